"""transformers, with the compressed-tensors library."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from weighbridge.formats.gptq.config import Config as GptqConfig
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.runtimes.common import config_groups, files, spelling, weights
from weighbridge.runtimes.common.ignore_lists import ignore_list
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import DryLoad, Request, Scores
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import (
    architectures,
    compressed_tensors,
    config_reading,
    fp8,
    layer_choice,
)
from weighbridge.runtimes.transformers.built_linears import built_linears
from weighbridge.storage import inventory

# The loader puts a scaled activation into every AWQ model of these types.
_SCALED_ACTIVATION_TYPES = (
    *("starcoder2", "RefinedWebModel", "falcon", "mpt"),
    *("gptj", "gpt_neox", "gpt_bigcode", "bloom"),
)
_KERNEL_LIMITS = (architectures.unstackable_expert, architectures.quantized_modules)


def _other_weights(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    rivals = [name for name in files.other_files(stored) if name == "adapter_config.json"]
    read = {inventory.INDEX, *(path.name for path in stored.source.origin.weight_files)}
    named = stored.source.config.get(inventory.WEIGHTS_KEY)
    return files.shadowing([*rivals, named] if isinstance(named, str) and named not in read else rivals)


def _method_name(stored: Stored, deployment: Deployment) -> Iterable[Problem]:
    # `config_reading` judges the first, and the loader knows the second by `load_in_4bit` or `load_in_8bit`.
    if stored.format in ("compressed-tensors", "bitsandbytes"):
        return ()
    return spelling.method_name(str, Effect.MISREAD)(stored, deployment)


def _gptq_dynamic_rules(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = GptqConfig(replace(stored.source, notes=[]))
    kinds = {(use.scheme.element.bits, use.scheme.cell_columns) for use in stored.uses}
    dense = filter(stored.family.is_block_linear, stored.dense_matrices)
    if len(kinds) > 1 or any(map(config.skips, dense)):
        message = "the layers differ in their schemes, and transformers' GPTQConfig drops the `dynamic` rules"
        yield limit(message, "Load the model with GPTQModel or vLLM.")


def _awq_activation_scales(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.family.model_type not in _SCALED_ACTIVATION_TYPES:
        return
    scaled = (name.removesuffix(".scales") for name in stored.source.tensors if name.endswith(".scales"))
    if all(module in stored.checkpoint.weights for module in scaled):
        message = "transformers expects activation scales in an AWQ model of this type, and there are none"
        yield limit(message, "For transformers, convert with --to gptq or --to compressed-tensors.")


def _unknown_method(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The loader takes a model whose quantization it does not know for a dense one."""
    if stored.format == "turboquant":
        yield from architectures.dense_split_experts(stored, deployment)
    if stored.format == "modelopt" and any(use.scheme.element.bits == 8 for use in stored.uses):
        message = "transformers does not know ModelOpt, and loads 8-bit codes without their scales"
        yield limit(message, "For transformers, convert with --to compressed-tensors.", Effect.CAVEAT)
    if stored.format == "nvfp4" and stored.source.package is None:
        message = "transformers does not know WUSH, and loads this folder with random weights in its Linears"
        yield limit(message, "Use WUSH's own loader or weighbridge.load_model.", Effect.CAVEAT)


class Transformers(Runtime):
    name = "transformers"
    release = "transformers 5.27.1 with compressed-tensors 0.21.0"
    common = Support(
        (architectures.split_expert,),
        (
            _other_weights,
            _method_name,
            spelling.whole_sizes,
            architectures.short_floats,
            architectures.unknown_type,
        ),
    )
    foreign_rules = (_unknown_method,)
    formats: ClassVar = {
        "compressed-tensors": Support(
            (
                compressed_tensors.limits,
                architectures.quantized_modules,
                weights.no_transforms,
                weights.whole_groups,
            ),
            (
                files.fatal_note("legacy-config-key", Effect.UNAPPLIED),
                config_groups.known_keys,
                config_reading.misreadings,
                compressed_tensors.mixed_experts,
                weights.no_activation_order,
                weights.no_padded_packing,
                weights.packed_zero_points,
                ignore_list({"regex"}),
            ),
            is_own=True,
        ),
        "gptq": Support(_KERNEL_LIMITS, rules=(files.settings_in_config, _gptq_dynamic_rules), is_own=True),
        "awq": Support(
            _KERNEL_LIMITS,
            rules=(
                files.settings_in_config,
                _awq_activation_scales,
                ignore_list({"suffix", "parent", "glob"}),
            ),
            is_own=True,
        ),
        "fp-quant": Support(is_own=True),
        "auto-round": Support(rules=(layer_choice.auto_round,), is_own=True),
        "bitsandbytes": Support(rules=(layer_choice.bitsandbytes,), is_own=True),
        "fp8": Support((fp8.limits,), (fp8.stored_form,)),
        "mxfp4": Support(is_own=True),
        "dense": Support(rules=(architectures.dense_split_experts,), is_own=True),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        return ["transformers", "serve", path]

    def looked_up_names(self, model: Checkpoint) -> Mapping[str, Iterable[str]]:
        return built_linears(model)

    # These two import torch, which the written rules do without.

    def score(self, request: Request) -> Scores:
        from weighbridge.runtimes.transformers.engine import score

        return score(request)

    def dry_load(self, stored: Stored) -> DryLoad:
        from weighbridge.runtimes.transformers.dry_load import dry_load

        return dry_load(stored)


RUNTIME = Transformers()
