"""Mistakes of converters, which only the reference can show: a wrong code order, zero point or scale.

Each spoils a module throughout, so its first rows name it. Comparing every weight is the work of `verify`.
"""

from collections.abc import Iterator

import numpy as np

from weighbridge.execution.runner import Runner, batches
from weighbridge.execution.slots import taking_turns
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, same_bytes, to_float
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.fields import INTERLEAVE
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.verifiers.alignment import aligned_items, by_tensor_name

_ROWS = 16
_LEAST_WEIGHTS = 64
# Relative L2 errors. Three-bit codes stay below the first; unrelated weights are at 1.41.
_NOTICEABLE, _UNRELATED = 0.25, 0.9
_ORDERS = {
    "the two nibbles of each byte swapped": (1, 0, 3, 2, 5, 4, 7, 6),
    "each word's codes reversed": (7, 6, 5, 4, 3, 2, 1, 0),
    "AWQ's interleave applied": INTERLEAVE,
    "AWQ's interleave undone": tuple(np.argsort(INTERLEAVE).tolist()),
}
_CONVERT_AGAIN = "Convert the reference again, with `weighbridge convert`."

_Pair = tuple[str, Weight | Tensor, Weight | Tensor]


def check_misreadings(checkpoint: Checkpoint, reference: Checkpoint, runner: Runner) -> Iterator[Finding]:
    found, wanted = (
        by_tensor_name(items, checkpoint, reference) for items in aligned_items(checkpoint, reference)
    )
    pairs = [(name, part, wanted[name]) for name, part in found.items() if name in wanted]
    pairs = [pair for pair in pairs if pair[1].shape == pair[2].shape]
    for findings in runner.map(_compare_batch, batches(pairs, lambda pair: 1, 32)):
        yield from findings


def _compare_batch(pairs: list[_Pair]) -> list[Finding]:
    findings = []
    with taking_turns([found.size for _, found, _ in pairs]), reading_ahead():
        for name, found, wanted in pairs:
            try:
                if isinstance(found, Tensor) and isinstance(wanted, Tensor):
                    finding = _compare_plain(name, found, wanted)
                else:
                    with np.errstate(all="ignore"):
                        finding = _diagnose(name, found, _first_rows(found), _first_rows(wanted))
            except (CheckpointError, IndexError):  # damage, such as a wild g_idx, that the value scan reports
                continue
            findings += [finding] if finding else []
    return findings


def _compare_plain(name: str, found: Tensor, wanted: Tensor) -> Finding | None:
    if found.size == 0 or same_values(found, wanted):
        return None
    message = "an unquantized tensor has other values than in the reference"
    fix = (
        "Expected where a quantizer folds scales or rotations into it; otherwise copy it from the reference."
    )
    return Finding("tensor-changed", "warning", message, found.file, name, fix=fix)


def same_values(found: Tensor, wanted: Tensor) -> bool:
    """A tensor that was only cast to another dtype is the same."""
    start = 0
    for tile in found.tiles():
        original = wanted.read_rows(start, start + len(tile))
        start += len(tile)
        if found.dtype != wanted.dtype and {found.dtype, wanted.dtype} <= set(DENSE_FLOATS):
            with np.errstate(over="ignore"):
                original = to_float(original, wanted.dtype, np.float64).astype(tile.dtype)
        if not same_bytes(tile, original):
            return False
    return True


def _first_rows(part: Weight | Tensor) -> Array:
    rows = min(part.shape[0], _ROWS)
    if isinstance(part, Weight):
        return decode_reference(part, 0, rows)
    return to_float(part.read_rows(0, rows), part.dtype, np.float64)


def _diagnose(name: str, part: Weight | Tensor, found: Array, wanted: Array) -> Finding | None:
    size = float(np.linalg.norm(wanted))

    def error_of(values: Array) -> float:
        return float(np.linalg.norm(values - wanted)) / size

    if not (size > 0 and np.isfinite(size) and np.isfinite(found).all()) or (error := error_of(found)) == 0:
        return None
    if isinstance(part, Weight) and (shift := _shift_in_steps(part, found - wanted)):
        message = "the weights are one step away from the reference's, so the zero points are off by one"
        fix = "In GPTQ, correct checkpoint_format: only `gptq`, not `gptq_v2`, stores zero points less one."
        return Finding(
            "zero-point-off-by-one", "error", message, None, name, None, f"{shift:+.2f} steps", fix
        )
    if error < _NOTICEABLE:
        return None
    ratio = float(np.linalg.norm(found)) / size
    if not 2 / 3 < ratio < 1.5 and error_of(found / ratio) < _NOTICEABLE and _has_single_scale(part):
        message = "the weights are the reference's times one factor, so the global scale is wrong or inverted"
        return Finding(
            "global-scale-wrong", "error", message, None, name, "1", f"{ratio:.4g}", _CONVERT_AGAIN
        )
    for description, candidate in _reorderings(found) if error > _UNRELATED else ():
        if error_of(candidate) < error / 2:
            message = "the weights match the reference only in another order of the packed codes"
            return Finding(
                "code-order-wrong", "error", message, None, name, None, description, _CONVERT_AGAIN
            )
    if error <= _UNRELATED:
        return None
    message = "the weights do not resemble the reference's"
    fix = "Expected only if the model was rotated or rescaled; `weighbridge verify` compares the outputs."
    return Finding(
        "weights-unrelated", "warning", message, None, name, None, f"a relative error of {error:.2g}", fix
    )


def _has_single_scale(part: Weight | Tensor) -> bool:
    return isinstance(part, Weight) and (part.global_scale is not None or part.scales.size == 1)


def _shift_in_steps(weight: Weight, error: Array) -> float | None:
    """Rounding errors average to nothing. A zero point that is off moves every weight by a whole step."""
    scheme = weight.scheme
    if scheme.element.kind != "int" or not weight.is_plain or scheme.cell_rows != 1 or weight.global_scale:
        return None
    columns = weight.shape[1]
    cells = (
        weight.group_index.read()
        if weight.group_index
        else np.arange(columns) // (scheme.cell_columns or columns)
    )
    scales = to_float(weight.scales.read_rows(0, len(error)), scheme.scale_dtype)[:, cells]
    steps: Array = error[scales != 0] / scales[scales != 0]
    if steps.size < _LEAST_WEIGHTS:
        return None
    shift = float(np.median(steps))
    return shift if 0.8 < abs(shift) < 1.2 and np.mean(steps * shift > 0) > 0.9 else None


def _reorderings(values: Array) -> Iterator[tuple[str, Array]]:
    for axis, length in enumerate(values.shape):
        for description, order in _ORDERS.items() if length % 8 == 0 else ():
            yield description, values.take(np.arange(length).reshape(-1, 8)[:, order].reshape(-1), axis)
