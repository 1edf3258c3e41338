"""The schemes and settings of compressed-tensors that vLLM has a method for."""

from collections.abc import Iterator

from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP4, FP8, WHOLE, Activations, Scheme, integer
from weighbridge.runtimes.deployment import BLACKWELL, HOPPER, Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.vllm.experts import fits_marlin, prefers_humming

_INT4, _INT8 = integer(4), integer(8)
_NO_METHOD = "the loader has no method for these weights with these activations"
_FOLD = "Fold the transforms in with --to dense, or with a --scheme that has none."


def settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """What vLLM refuses from the config alone, whatever the tensors hold."""
    assert stored.settings is not None
    cache = stored.checkpoint.kv_cache.scheme if stored.checkpoint.kv_cache else None
    if cache and not (cache.element == FP8 and cache.symmetric and cache.granularity in ("tensor", "head")):
        message = "a quantized KV cache must be symmetric FP8, by tensor or by head"
        yield limit(message, "Remove kv_cache_scheme from the config.")
    if stored.settings.section("sparsity_config").names("targets"):
        message = (
            "the loader refuses a sparsity_config that has targets, even for weights that are stored dense"
        )
        yield limit(message, rewrite_as(stored.format))
    groups = stored.settings.section("config_groups")
    for name, group in groups.values.items():
        if not isinstance(group, dict):
            yield limit("the loader does not know presets, only whole groups", rewrite_as(stored.format)).at(
                [name]
            )
        elif not group.get("weights") and not _is_of_attention(groups.section(name)):
            yield limit("the loader refuses a config group that quantizes no weights", "Remove it.").at(
                [name]
            )


def _is_of_attention(group: Settings) -> bool:
    first, *others = group.names("targets") or [""]
    return first.endswith("Attention") and not others


def transforms(use: Use, deployment: Deployment) -> Iterator[Problem]:
    inputs = use.scheme.input_transform
    if inputs or use.scheme.output_transform:
        if use.is_expert:
            yield limit("the loader has no place for a transform of experts", _FOLD)
        elif use.is_embedding or use.is_head:
            message = "vLLM applies no transform to embeddings or the head"
            yield Problem(
                Effect.UNAPPLIED, Finding("transform-ignored-by-loader", "warning", message, fix=_FOLD)
            )
        elif use.has_bias:
            yield limit("vLLM cannot run a layer that has both a transform and a bias", _FOLD)
    if inputs and inputs.name in ("shared", "per-block"):
        yield limit("the loader divides a random matrix by the root of its size, and the library does not")


def methods(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme, capability = use.scheme, deployment.gpu.capability
    if not _has_method(use, capability):
        yield limit(f"{_NO_METHOD} in experts" if use.is_expert else _NO_METHOD, found=scheme)
    elif use.is_expert and scheme.element.kind == "int" and scheme.activations is None:
        if not _has_expert_kernel(use, deployment):
            yield limit("the loader has no kernel here for experts in this scheme", found=scheme)
    elif (
        scheme.granularity == "block"
        and scheme.activations
        and use.is_followed
        and use.rows % scheme.cell_rows
    ):
        expected = f"a multiple of {scheme.cell_rows}"
        yield limit(
            "the parts of a fused layer must hold whole blocks of rows", found=f"{use.rows}, not {expected}"
        )
    elif scheme.is_microscaled and scheme.activations is None and _rounds_activations(use, capability):
        message = (
            "on this GPU the loader quantizes the activations too, though the checkpoint does not ask for it"
        )
        yield limit(message, "Convert it with --to humming, which keeps the codes.", found=scheme)


def _has_method(use: Use, capability: int) -> bool:
    scheme, inputs = use.scheme, use.scheme.activations
    if scheme.element.kind == "int" and inputs is None:
        return scheme.cell_rows == 1 and scheme.element.bits > 1
    if use.is_embedding:
        return False
    if scheme.element.kind == "int" and inputs is not None:
        is_packed = storage_format(scheme) == "pack-quantized"
        needs_hopper = inputs.element.kind == "float"
        return _runs_integers(scheme, inputs, is_packed, use.is_expert) and (
            capability == HOPPER or not needs_hopper
        )
    return _runs_floats(scheme, inputs, use.is_expert)


def _has_expert_kernel(use: Use, deployment: Deployment) -> bool:
    """Marlin alone takes one scale a row, and no kernel takes 8 bits with zero points."""
    scheme = use.scheme
    if scheme.cell_columns != WHOLE:
        return not (scheme.zero and scheme.element.bits == 8)
    if scheme.zero:
        return scheme.element.bits == 4 and fits_marlin(use)
    return scheme.element.bits in (4, 8) and fits_marlin(use) and not prefers_humming(deployment)


def _rounds_activations(use: Use, capability: int) -> bool:
    """vLLM has one method for MXFP4 and one for MXFP8, whatever the config says of the activations."""
    if use.scheme.element == FP4 and not use.is_expert:
        return capability >= HOPPER
    return use.scheme.element in (FP4, FP8) and capability >= BLACKWELL


def _runs_floats(scheme: Scheme, inputs: Activations | None, is_expert: bool) -> bool:
    if scheme.is_nvfp4:
        return inputs is None or (inputs.element, inputs.group_size) == (FP4, 16)
    if scheme.is_microscaled:
        return scheme.element in (FP4, FP8) or (
            not is_expert and (inputs is None or (inputs.element, inputs.group_size) == (FP8, 32))
        )
    if scheme.element != FP8 or scheme.granularity == "group" or scheme.zero:
        return False
    if not is_expert:
        return True
    if inputs is None or inputs.element != FP8:
        return False
    cells = (scheme.granularity, inputs.granularity)
    return scheme.granularity == "block" or cells in (("tensor", "tensor"), ("channel", "token"))


def _runs_integers(scheme: Scheme, inputs: Activations, is_packed: bool, is_expert: bool) -> bool:
    by_row, by_token = scheme.cell_rows == 1, inputs.granularity == "token" and not inputs.static
    is_symmetric = scheme.zero is None
    if inputs.element.kind == "float":
        is_w4a8 = scheme.element == _INT4 and inputs.element == FP8 and scheme.granularity == "group"
        return is_w4a8 and by_token and is_symmetric and (is_expert or scheme.cell_columns == 128)
    if inputs.element == _INT8 and is_symmetric:
        if by_token and scheme.element == _INT4 and by_row:
            return not is_expert
        if is_expert:
            return by_token and scheme.element == _INT8 and scheme.granularity == "channel"
        is_static = inputs.static and inputs.granularity == "tensor"
        is_w8 = scheme.element == _INT8 and scheme.granularity in ("tensor", "channel") and not is_packed
        if (is_w8 and (by_token or is_static)) or (by_row and is_static and scheme.output_activations):
            return True
    is_dynamic = not inputs.static and inputs.symmetric and inputs.granularity in ("token", "group")
    return not is_expert and is_packed and by_row and is_dynamic and inputs.element in (_INT4, _INT8)
