"""The schemes and settings of GPTQ, AWQ and Humming that vLLM has a method for."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.formats.gptq.config import Config
from weighbridge.ir.scheme import FP4, WHOLE
from weighbridge.runtimes.deployment import AMPERE, Deployment
from weighbridge.runtimes.problems import REQUANTIZE, Problem, limit
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.vllm.experts import MARLIN_GROUPS, fits_marlin, prefers_humming
from weighbridge.runtimes.vllm.models import is_merged

_USE_COMPRESSED_TENSORS = "For vLLM, convert with --to compressed-tensors."
# Each with its other spellings.
_NEEDED_KEYS = {
    "gptq": (("bits",), ("group_size",), ("desc_act",), ("sym",)),
    "awq": (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)),
}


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
    scheme = use.scheme
    # No loader reads a transposed layer from compressed-tensors.
    fix = REQUANTIZE if use.family.is_transposed(use.module) else _USE_COMPRESSED_TENSORS
    if scheme.zero or scheme.element.bits not in (4, 8):
        yield limit("the loader runs only symmetric GPTQ of 4 or 8 bits", fix, found=scheme)
    elif scheme.cell_columns not in MARLIN_GROUPS and not use.is_expert:
        message = "the loader runs GPTQ only in groups of 32, 64 or 128 columns, or with one group a row"
        yield limit(message, fix, found=scheme)
    elif (
        use.is_expert
        and scheme.cell_columns == WHOLE
        and (prefers_humming(deployment) or not fits_marlin(use))
    ):
        yield limit("the loader has no kernel here for GPTQ experts with one group a row", found=scheme)


def awq(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.is_expert and use.scheme.cell_columns == WHOLE:
        yield limit("the loader cannot build AWQ experts with one group a row", found=use.scheme)
    elif use.scheme.cell_columns % 32 and not use.is_expert:
        yield limit("the loader's AWQ kernels need groups of a multiple of 32 columns", found=use.scheme)


def mxfp4_kernels(use: Use, deployment: Deployment) -> Iterator[Problem]:
    is_mxfp4 = use.scheme.is_microscaled and use.scheme.element == FP4
    if is_mxfp4 and use.format in ("compressed-tensors", "mxfp4") and deployment.gpu.capability < AMPERE:
        yield limit("the loader runs MXFP4 only from sm_80 on", found=deployment.gpu)


def humming(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    if is_merged(use) and "tensor" in (scheme.granularity, scheme.global_scale):
        message = "the loader has room for one per-tensor Humming scale in a fused layer"
        yield limit(message, _USE_COMPRESSED_TENSORS, found=scheme)
    elif is_merged(use) and scheme.granularity == "block" and not use.is_expert:
        message = "the loader fails an assertion on Humming's block scales in a fused layer"
        yield limit(message, _USE_COMPRESSED_TENSORS, found=scheme)
