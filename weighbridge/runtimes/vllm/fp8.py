"""What vLLM makes of the formats `fp8` and `mxfp4`."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.formats.fp8.dialect import FBGEMM, MXFP8
from weighbridge.ir.scheme import FP4, FP8
from weighbridge.kernels.scales import are_powers_of_two
from weighbridge.runtimes.common import builders
from weighbridge.runtimes.common.fp8_format import (
    DEEPSEEK_V4,
    TO_COMPRESSED_TENSORS,
    method,
    server_names,
    stacked_modules,
    unread_names,
)
from weighbridge.runtimes.common.ignore_lists import ignore_entries
from weighbridge.runtimes.common.layers import Building, Fits, Kind, Layer, any_scheme
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm import lookups
from weighbridge.runtimes.vllm.architectures import Architecture
from weighbridge.runtimes.vllm.renames import renamed


def names(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if method(stored) == FBGEMM:
        fix = "Pass that flag, or convert it with --to compressed-tensors --allow-lossy, which drops the cap."
        yield limit("vLLM runs fbgemm_fp8 only with --allow-deprecated-quantization", fix)
    yield from unread_names(stored, server_names(stored), Effect.UNSUPPORTED, TO_COMPRESSED_TENSORS)
    stacked = stacked_modules(stored)
    if stacked and stored.family.model_type.startswith("granitemoe"):
        message = "the loader takes this family's quantized experts only one by one"
        yield limit(message, TO_COMPRESSED_TENSORS).at(stacked)
    if stacked and stored.family.model_type == "qwen3_vl_moe" and not _is_transposed(stored):
        message = "the loader takes this family's stacked experts as [experts, in, out], and these are not"
        yield limit(message, TO_COMPRESSED_TENSORS).at(stacked)


def _is_transposed(stored: Stored) -> bool:
    model = stored.checkpoint
    for name, tensor in stored.source.tensors.items():
        if name.endswith(".experts.down_proj") and (own := model.weights.get(name[:-9] + "0.down_proj")):
            return tensor.shape[1:] == own.shape[::-1]
    return True


def fp4_experts(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    elements = {use.scheme.element for use in stored.uses if use.is_expert}
    settings = stored.settings.values if stored.settings else {}
    if stored.family.model_type in DEEPSEEK_V4:
        declared = stored.source.config.get("expert_dtype") or settings.get("expert_dtype") or "fp4"
        is_declared = declared == "fp4"
        if is_declared and not stored.source.headers_only:
            yield from _whole_exponents(stored)
    else:
        is_declared = (settings.get("store_dtype") or settings.get("expert_dtype")) == "mxfp4"
    if elements and elements != {FP4 if is_declared else FP8}:
        message = f"by the config, the loader builds these experts for {'MXFP4' if is_declared else 'FP8'}"
        yield limit(message, "Correct expert_dtype, or convert the model with --to compressed-tensors.")


def _whole_exponents(stored: Stored) -> Iterator[Problem]:
    weights = stored.checkpoint.weights
    if others := [module for module, weight in weights.items() if not are_powers_of_two(weight.scales)]:
        message = "beside MXFP4 experts, the loader rounds every block scale to a power of two"
        yield limit(message, "Convert it with --scheme fp8-block.", Effect.UNAPPLIED).at(others)


def layers(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """A skip list that vLLM reads otherwise than transformers is still a valid one."""
    for problem in lookups.look_up(_building)(stored, deployment):
        yield replace(problem, effect=Effect.UNAPPLIED) if problem.effect is Effect.MISREAD else problem


def _building(stored: Stored, architecture: Architecture) -> Building:
    if method(stored) == MXFP8:
        return lookups.modelopt(stored, architecture)
    skipped = {renamed(entry, architecture.mappers) for entry in ignore_entries(stored)}
    of_experts = "\n".join(entry for entry in skipped if "experts" in entry)

    def build(layer: Layer) -> Fits | None:
        is_fused = layer.kind is Kind.LINEAR and layer.parts
        is_skipped = builders.is_listed(layer, skipped.__contains__)
        is_skipped |= "experts" in layer.name and not is_fused and layer.name in of_experts
        return any_scheme if layer.kind in (Kind.LINEAR, Kind.EXPERTS) and not is_skipped else None

    return build
