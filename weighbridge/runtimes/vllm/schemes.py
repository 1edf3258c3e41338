"""The schemes and settings that vLLM has a method for, on some GPU."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.formats.gptq.config import Config
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP4, FP8, Activations, Scheme, integer
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored, Use

_INT4, _INT8 = integer(4), integer(8)
# Each with its other spellings.
_NEEDED_KEYS = {
    "gptq": (("bits",), ("group_size",), ("desc_act",), ("sym",)),
    "awq": (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)),
}
_NO_METHOD = "the loader has no method for these weights with these activations"


def kv_cache(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    cache = stored.checkpoint.kv_cache.scheme if stored.checkpoint.kv_cache else None
    if cache and not (cache.element == FP8 and cache.symmetric and cache.granularity in ("tensor", "head")):
        message = "a quantized KV cache must be symmetric FP8, by tensor or by head"
        yield limit(message, "Remove kv_cache_scheme from the config.")


def needed_keys(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    for names in _NEEDED_KEYS[stored.format]:
        if stored.settings is not None and not any(name in stored.settings.values for name in names):
            message = "the loader has no default for this key of the quantization config"
            fix = f"Add it, or rewrite the model: `weighbridge convert SRC DST --to {stored.format}`."
            yield limit(message, fix).at(names[:1])


def gptq_settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = Config(replace(stored.source, notes=[]))
    for module, weight in stored.checkpoint.weights.items():
        declared, scheme = config.layer(module), weight.scheme
        # Headers cannot show that the columns are reordered, so there the declaration alone counts.
        is_reordered = scheme.reordered and not stored.source.headers_only
        if (declared.desc_act and declared.cell_columns and not is_reordered) or not (
            declared.symmetric or scheme.zero
        ):
            message = "the loader refuses desc_act = true and sym = false, even where they change nothing"
            fix = "`weighbridge convert SRC DST --to gptq` declares only what the tensors need."
            yield limit(message, fix).at([module])


def gptq(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.zero or use.scheme.element.bits not in (4, 8):
        fix = "For vLLM, convert with --to compressed-tensors."
        yield limit("the loader runs only symmetric GPTQ of 4 or 8 bits", fix, found=use.scheme)


def marlin_groups(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.cell_columns not in (0, 32, 64, 128, use.columns):
        yield limit("vLLM's Marlin kernels take only groups of 32, 64 or 128 columns, or one group a row")


def modelopt(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.input_transform:
        yield limit("the loader rejects NVFP4_AWQ", found=use.scheme)
    if any(part in use.module for part in ("vision_tower", "vision_model", "vit_large_projector")):
        message = "vLLM takes a ModelOpt model's vision tower to be dense, whatever the config says"
        yield limit(message, "For vLLM, convert with --to compressed-tensors.")


def humming(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.is_fused and "tensor" in (use.scheme.granularity, use.scheme.global_scale):
        message = "the loader has room for one per-tensor Humming scale in a fused layer"
        yield limit(message, "For vLLM, convert with --to compressed-tensors.", found=use.scheme)


def compressed_tensors(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme, inputs = use.scheme, use.scheme.activations
    fold = "Fold the transforms in with --to dense, or with a --scheme that has none."
    if scheme.input_transform or scheme.output_transform:
        if use.is_expert or use.is_embedding or use.is_head:
            message = "vLLM applies no transform to experts, embeddings or the head"
            yield Problem(
                Effect.UNAPPLIED, Finding("transform-ignored-by-loader", "warning", message, fix=fold)
            )
        elif use.has_bias:
            yield limit("vLLM cannot run a layer that has both a transform and a bias", fold)
    if scheme.input_transform and scheme.input_transform.name in ("shared", "per-block"):
        yield limit("the loader divides a random matrix by the root of its size, and the library does not")
    if scheme.element.kind == "int" and inputs is None:
        runs = scheme.cell_rows == 1 and scheme.element.bits > 1
    elif use.is_embedding:
        runs = False
    elif scheme.element.kind == "int" and inputs is not None:
        runs = _runs_integers(scheme, inputs, storage_format(scheme) == "pack-quantized", use.is_expert)
    else:
        runs = _runs_floats(scheme, inputs, use.is_expert)
    if not runs:
        yield limit(f"{_NO_METHOD} in experts" if use.is_expert else _NO_METHOD, found=scheme)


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
            return True
        if is_expert:
            return by_token and scheme.element == _INT8 and scheme.granularity == "channel"
        is_static = inputs.static and inputs.granularity == "tensor"
        is_w8 = scheme.element == _INT8 and scheme.granularity in ("tensor", "channel") and not is_packed
        if (is_w8 and (by_token or is_static)) or (by_row and is_static and scheme.output_activations):
            return True
    is_dynamic = not inputs.static and inputs.symmetric and inputs.granularity in ("token", "group")
    return not is_expert and is_packed and by_row and is_dynamic and inputs.element in (_INT4, _INT8)
