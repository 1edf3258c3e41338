"""What transformers makes of native FP8. Without a GPU that has FP8, it dequantizes while it loads."""

from collections.abc import Iterator

from weighbridge.families.experts import expert_layout
from weighbridge.formats.fp8.dialect import FBGEMM
from weighbridge.runtimes.common.fp8_format import (
    TO_COMPRESSED_TENSORS,
    method,
    stacked_modules,
    unread_names,
    wrongly_split,
)
from weighbridge.runtimes.common.ignore_lists import ignore_entries
from weighbridge.runtimes.deployment import ADA, DEFAULT_GPU, Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.transformers.layer_choice import skip_list

_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
# In the other order than servers try them.
_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers")
_NAMES = dict.fromkeys(("block", "tensor", "group"), _SCALES) | {"input": ("activation_scale",)}
_OR_DENSE = "Name such a GPU with --gpu, or convert the model with --to dense."


def _dequantizes(deployment: Deployment) -> bool:
    """It may, unless the user has named a GPU: unlike a server, it also runs without one."""
    return deployment.gpu is DEFAULT_GPU or deployment.gpu.capability < ADA


def needs_gpu(stored: Stored) -> bool:
    """Whether a load on the CPU would say nothing of how the checkpoint loads where it can."""
    return stored.format == "fp8" and bool(
        method(stored) == FBGEMM or stacked_modules(stored) or any(map(_has_partial_block, stored.uses))
    )


def _has_partial_block(use: Use) -> bool:
    sides = ((use.rows, use.scheme.cell_rows), (use.columns, use.scheme.cell_columns))
    return any(0 < cell < size and size % cell for size, cell in sides)


def limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if _dequantizes(deployment) and _has_partial_block(use):
        message = "without a GPU that has FP8, the loader misplaces the scales of a partial block, or raises"
        yield limit(message, _OR_DENSE, Effect.UNAPPLIED, f"{use.rows} x {use.columns}")
    is_unusual = use.has_bias or any(stack.transposed for stack in expert_layout(use.config).saved)
    if use.is_expert and is_unusual and use.scheme.granularity != "channel":
        yield limit("the loader has no FP8 form of this family's experts", "Convert it with --to dense.")


def stored_form(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if method(stored) == FBGEMM:
        if _dequantizes(deployment):
            yield limit("the loader runs fbgemm_fp8 only on a GPU that has FP8", _OR_DENSE)
        return
    yield from unread_names(stored, _NAMES, Effect.UNAPPLIED, TO_COMPRESSED_TENSORS)
    if (stacked := stacked_modules(stored)) and _dequantizes(deployment):
        message = "without a GPU that has FP8, the loader drops the scales of stacked experts"
        yield limit(message, _OR_DENSE, Effect.UNAPPLIED).at(stacked)
    if split := wrongly_split(stored):
        message = "the loader reads this family's experts only as stacks, and leaves these at random values"
        yield limit(message, "Convert it with --to dense.", Effect.UNAPPLIED).at(split)
    if not _dequantizes(deployment):
        yield from _built_as_stored(stored)


def _built_as_stored(stored: Stored) -> Iterator[Problem]:
    settings = stored.settings.values if stored.settings else {}
    if "weight_block_size" not in settings and any(use.scheme.granularity == "tensor" for use in stored.uses):
        message = "without this key the loader takes blocks of 128 x 128"
        yield limit(message, rewrite_as(stored.format)).at(["weight_block_size"])
    entries = ignore_entries(stored, _SKIP_KEYS)
    yield from skip_list(stored, _SKIP_KEYS[0], entries, rewrite_as(stored.format))
