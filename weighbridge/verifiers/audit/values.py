"""Rules on values. Every float is read; integer codes, whose every bit pattern is valid, only for blanks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import compress

import numpy as np

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import Runner, batches
from weighbridge.execution.slots import taking_turns
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS, as_bytes, round_to, to_float
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.ir.rearranged import in_any_order
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import FP4, FP8, FP8_E5M2, Element
from weighbridge.ir.tensor import TILE_BYTES, Tensor, spans
from weighbridge.ir.weight import Factor, Packing, Weight
from weighbridge.kernels.decode import read_group_index
from weighbridge.kernels.extent import FLOAT_DTYPES, Extent, extent
from weighbridge.kernels.fields import PackedDownColumns
from weighbridge.storage.containers.sequential import runs_of
from weighbridge.storage.containers.stored import SMALL_BYTES, reading_ahead
from weighbridge.verifiers.audit.input_scales import check_input_peaks

_TASK_BYTES = 32 << 20
# What opening a tensor costs, as bytes read in the same time.
_TENSOR_OVERHEAD = 128 << 10
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# The weights of trained models stay below a thousand, and an inverted scale takes them past a million.
_LARGEST_WEIGHT = 1e4
_E4M3_MAX = 448.0
_CODE_DTYPES = {FP8: "F8_E4M3", FP8_E5M2: "F8_E5M2"}
# Where the largest code of a matrix lies, under exact scales or powers of two.
_TOP_CODES = {"F8_E4M3": (224, 448), "F8_E5M2": (28672, 57344), "I8": (127, 128)}
_FEWEST_CODES = 16
_QUANTIZE_AGAIN = "Quantize the layer again, from sound weights."
_CALIBRATE_AGAIN = "Calibrate again, with data that reaches every layer and expert."


@dataclass(frozen=True, slots=True)
class _Piece:
    """Some rows of a plain tensor."""

    name: str
    tensor: Tensor
    start: int
    stop: int
    is_static_scale: bool = False


@dataclass(slots=True)
class Scan:
    findings: list[Finding] = field(default_factory=list)
    # The multiplier that serves a whole module, by (module, "weight" or "input").
    global_scales: dict[tuple[str, str], float] = field(default_factory=dict)
    # The largest input that each module's static scale has room for.
    input_peaks: dict[str, float] = field(default_factory=dict)


def scan_values(checkpoint: Checkpoint, unread: dict[str, Tensor], runner: Runner) -> Scan:
    """`unread` holds the tensors of modules that the reader gave up on."""
    items: list[Weight | _Piece] = [*checkpoint.weights.values(), *_pieces(checkpoint.tensors | unread)]
    if checkpoint.kv_cache is not None:
        items += (
            _Piece(name, tensor, 0, tensor.row_count, name.endswith("scale"))
            for name, tensor in checkpoint.kv_cache.tensors.items()
            if tensor.dtype in FLOAT_DTYPES
        )
    tasks = list(batches(items, lambda item: _bytes(item) + _TENSOR_OVERHEAD, _TASK_BYTES))
    total = Scan()
    with progress("auditing", len(items), unit=" tensors") as advance:
        for task, scan in zip(tasks, runner.map(_scan_batch, tasks), strict=True):
            total.findings += scan.findings
            total.global_scales |= scan.global_scales
            total.input_peaks |= scan.input_peaks
            advance(len(task))
    total.findings += check_input_peaks(checkpoint, total.input_peaks)
    return total


def _pieces(tensors: dict[str, Tensor]) -> Iterator[_Piece]:
    for name, tensor in tensors.items():
        if tensor.dtype in FLOAT_DTYPES and tensor.size:
            if tensor.row_bytes > TILE_BYTES:
                width = tensor.shape[-1]
                tensor = tensor.reshape(tensor.size // width, width)
            for start, stop in spans(0, tensor.row_count, _TASK_BYTES // tensor.row_bytes):
                yield _Piece(name, tensor, start, stop)


def _bytes(item: Weight | _Piece) -> int:
    if isinstance(item, _Piece):
        return (item.stop - item.start) * item.tensor.row_bytes
    return item.scales.nbytes + (item.size if item.scheme.element in _CODE_DTYPES else 0)


def _scan_batch(items: list[Weight | _Piece]) -> Scan:
    scan = Scan()
    sizes = [_bytes(item) if isinstance(item, _Piece) else item.size for item in items]
    with taking_turns(sizes), reading_ahead():
        for item in items:
            try:
                scan.findings += _scan_piece(item) if isinstance(item, _Piece) else _scan_weight(item, scan)
            except CheckpointError as error:
                scan.findings.append(error.finding)
    return scan


def _extent(tensor: Tensor, with_smallest: bool = False) -> Extent:
    return extent(runs_of(in_any_order(tensor)), tensor.dtype, with_smallest)


def _not_finite(found: Extent) -> str:
    return "NaN" if math.isnan(found.largest) else "infinity"


def _scan_piece(piece: _Piece) -> Iterator[Finding]:
    name, tensor = piece.name, piece.tensor
    if piece.is_static_scale:
        yield from _single_scale_faults(name, tensor, _extent(tensor, with_smallest=True), _CALIBRATE_AGAIN)
        return
    found = extent(runs_of(tensor, piece.start, piece.stop), tensor.dtype, with_smallest=False)
    leaf = name.rpartition(".")[2]
    if not found.is_finite and "scale" in leaf:
        yield _scale_not_finite(name, tensor, found, _QUANTIZE_AGAIN)
    # Masks and clipping bounds are infinite by design.
    elif math.isnan(found.largest) or (not found.is_finite and leaf.endswith(("weight", "bias", "proj"))):
        yield _value_not_finite(name, tensor, found)
    elif found.largest == 0 and leaf == "weight" and len(tensor.shape) == 2:
        message = "the matrix, or a long run of its rows, is all zeros"
        fix = "Unless the model was made that way, download or export it again."
        yield Finding("tensor-blank", "warning", message, tensor.file, name, fix=fix)
    elif leaf.endswith(("weight", "proj")) and (kind := _bare_codes(piece, found.largest)):
        message = "the matrix holds quantized codes as if they were weights: their scales were dropped"
        fix = "Dequantize the original again, and multiply each code by its scale."
        detail = f"{kind} values up to {found.largest:g}"
        yield Finding("codes-without-scales", "warning", message, tensor.file, name, None, detail, fix)


def _bare_codes(piece: _Piece, largest: float) -> str | None:
    """The type whose codes a dense matrix holds, if it reaches that type's top and has no other values."""
    tensor = piece.tensor
    kinds = [kind for kind, (least, most) in _TOP_CODES.items() if least <= largest <= most]
    if not kinds or tensor.dtype not in DENSE_FLOATS or len(tensor.shape) < 2:
        return None
    values = to_float(next(tensor.tiles(piece.start, piece.stop)), tensor.dtype)
    if len(np.unique(values)) < _FEWEST_CODES:
        return None
    return next((kind for kind in kinds if (to_float(round_to(values, kind), kind) == values).all()), None)


def _value_not_finite(name: str, tensor: Tensor, found: Extent) -> Finding:
    message = "the tensor holds NaN or infinity"
    fix = "Export the model again from a sound copy; if it overflowed float16, use bfloat16."
    return Finding(
        "value-not-finite", "error", message, tensor.file, name, "finite values", _not_finite(found), fix
    )


def _scale_not_finite(name: str, tensor: Tensor, found: Extent, fix: str) -> Finding:
    count = sum(int((~np.isfinite(to_float(tile, tensor.dtype))).sum()) for tile in tensor.tiles())
    detail = f"{_not_finite(found)} in {count:,} of {tensor.size:,}"
    message = "a scale is NaN or infinite"
    return Finding("scale-not-finite", "error", message, tensor.file, name, "finite scales", detail, fix)


def _single_scale_faults(name: str, tensor: Tensor, found: Extent, fix: str) -> list[Finding]:
    """The faults of a scale that runtimes divide by, and that no other scale can make up for."""
    if not found.is_finite:
        return [_scale_not_finite(name, tensor, found, fix)]
    if found.has_negative or found.smallest < _SMALLEST_NORMAL:
        message = "a global, activation or KV-cache scale is zero, negative or too small to invert"
        detail = f"{tensor.read_floats(np.float64).min():.6g}"
        expected = "a positive number with a finite reciprocal"
        return [Finding("scale-not-positive", "error", message, tensor.file, name, expected, detail, fix)]
    return []


def _largest_multiplier(factor: Factor, found: Extent) -> float:
    return 1 / found.smallest if factor.divides else found.largest


def _scan_weight(weight: Weight, scan: Scan) -> Iterator[Finding]:
    scales = _extent(weight.scales, with_smallest=True)
    if scales.is_finite:
        yield from _cell_scale_faults(weight, scales)
    else:
        yield _scale_not_finite(f"{weight.name} (weight scales)", weight.scales, scales, _QUANTIZE_AGAIN)
    multiplier = 1.0
    if (factor := weight.global_scale) is not None:
        found = _extent(factor.values, with_smallest=True)
        # Scales for single rows are like those of cells: a row may be zero, or have its sign there.
        by_row = weight.scheme.global_scale == "row" and found.is_finite and not factor.divides
        name = f"{weight.name} (global scale)"
        faults = [] if by_row else _single_scale_faults(name, factor.values, found, _QUANTIZE_AGAIN)
        yield from faults
        multiplier = math.nan if faults else _largest_multiplier(factor, found)
        if not faults and not by_row:
            scan.global_scales[weight.name, "weight"] = multiplier
    if math.isfinite(scales.largest * multiplier):
        yield from _magnitude_faults(weight, scales.largest, multiplier)
    yield from _activation_faults(weight, scan)
    yield from _code_faults(weight, scales)
    for name, tensor in _other_parts(weight):
        if tensor.dtype in FLOAT_DTYPES and not (found := _extent(tensor)).is_finite:
            yield _value_not_finite(f"{weight.name} ({name})", tensor, found)
    yield from _index_faults(weight)


def _cell_scale_faults(weight: Weight, scales: Extent) -> Iterator[Finding]:
    tensor, name = weight.scales, f"{weight.name} (weight scales)"
    # Beside a center, a scale of zero is that of a constant cell.
    if weight.scheme.centered and (scales.largest > 0 or not weight.scheme.is_affine):
        return
    if scales.largest == 0 or (scales.largest < _SMALLEST_NORMAL and tensor.dtype != "F8_E8M0"):
        message = "every scale of the layer is zero or denormal, so its weights are all zero"
        # A layer that was zero to begin with has one code throughout.
        severity: Severity = "warning" if _has_one_code(weight) else "error"
        yield Finding("scale-zero", severity, message, tensor.file, name, fix=_QUANTIZE_AGAIN)
    elif scales.smallest < _SMALLEST_NORMAL and tensor.dtype != "F8_E8M0":
        count = sum(int((np.abs(to_float(t, tensor.dtype)) < _SMALLEST_NORMAL).sum()) for t in tensor.tiles())
        # Eight-bit scales underflow in small groups by design.
        if not tensor.dtype.startswith("F8_") or 2 * count > tensor.size:
            message = "some scales are zero or denormal, so their weights are zero"
            fix = "Harmless if those weights were pruned; otherwise quantize the layer again."
            found = f"{count:,} of {tensor.size:,}"
            yield Finding("scale-zero", "warning", message, tensor.file, name, found=found, fix=fix)
    if scales.has_negative and weight.scheme.element == FP4:
        message = "an FP4 group scale is negative, and FP4 hardware reads scales as unsigned"
        yield Finding("scale-negative", "warning", message, tensor.file, name, fix=_QUANTIZE_AGAIN)


def _has_one_code(weight: Weight) -> bool:
    """Whether the stored rows are all alike."""
    first = as_bytes(weight.codes.tensor.read_rows(0, 1))
    return all((as_bytes(tile).reshape(len(tile), -1) == first).all() for tile in weight.codes.tensor.tiles())


@cache
def _largest_level(element: Element) -> float:
    return float(np.nanmax(levels(element))) if element.kind == "float" else float(element.midpoint)


def _magnitude_faults(weight: Weight, largest_scale: float, multiplier: float) -> Iterator[Finding]:
    peak = _largest_level(weight.scheme.element) * largest_scale * multiplier
    if peak <= _LARGEST_WEIGHT:
        return
    single = multiplier if weight.global_scale else largest_scale if weight.scales.size == 1 else 1.0
    file, expected, found = weight.scales.file, f"at most {_LARGEST_WEIGHT:g}", f"up to {peak:.3g}"
    if peak / single / single < _LARGEST_WEIGHT / 100:
        message = "the weights are huge, and would be plausible with the reciprocal of the global scale"
        fix = (
            "Store the reciprocal: compressed-tensors and FP-Quant divide by it, the other formats multiply."
        )
        yield Finding("global-scale-inverted", "error", message, file, weight.name, expected, found, fix)
    else:
        message = "the scales allow weights far larger than a trained model has"
        fix = "Compare with the original: `weighbridge verify PATH --against ORIGINAL`."
        yield Finding("magnitude-implausible", "warning", message, file, weight.name, expected, found, fix)


def _activation_faults(weight: Weight, scan: Scan) -> Iterator[Finding]:
    for side, static in (("input", weight.input_scale), ("output", weight.output_scale)):
        if static is None:
            continue
        name, tensor = f"{weight.name} ({side} scale)", static.scale.values
        found = _extent(tensor, with_smallest=True)
        faults = _single_scale_faults(name, tensor, found, _CALIBRATE_AGAIN)
        yield from faults
        activations = weight.scheme.activations
        if faults or side != "input" or activations is None:
            continue
        multiplier = _largest_multiplier(static.scale, found)
        if activations.granularity == "group":
            scan.global_scales[weight.name, side] = multiplier
            # Powers of two have the range to make up for any global scale.
            if activations.scale_dtype == "F8_E8M0":
                continue
            multiplier *= _E4M3_MAX
        scan.input_peaks[weight.name] = multiplier * _largest_level(activations.element)


def _code_faults(weight: Weight, scales: Extent) -> Iterator[Finding]:
    scheme, tensor = weight.scheme, weight.codes.tensor
    if dtype := _CODE_DTYPES.get(scheme.element):
        found = extent(runs_of(tensor), dtype, with_smallest=False)
        if not found.is_finite:
            yield _value_not_finite(f"{weight.name} (codes)", tensor, found)
    if scales.largest == 0 or not _has_blank_tile(tensor):
        return
    # Under an offset, zero bits are the most negative weight. Only a constant matrix has that everywhere.
    is_offset = scheme.element.kind == "int" and weight.codes.packing is not Packing.SIGNED_BYTES
    is_impossible = (
        is_offset and scheme.element.bits > 1 and not scheme.zero and scales.smallest < scales.largest
    )
    message = "the packed codes, or a long run of them, are all zero bytes"
    fix = "The tensor was never filled, or the download has a hole: fetch or export it again."
    yield Finding(
        "tensor-blank", "error" if is_impossible else "warning", message, tensor.file, weight.name, fix=fix
    )


def _has_blank_tile(tensor: Tensor) -> bool:
    """One byte that is not zero clears a tile, so its first row nearly always settles it."""
    if (size := tensor.nbytes) <= SMALL_BYTES:
        return not np.count_nonzero(tensor.read_bytes(0, size))
    step = max(TILE_BYTES // tensor.row_bytes, 1)
    count = tensor.row_count
    starts = [max(min(start, count - step), 0) for start in range(0, count, step)]
    for first, last in spans(0, len(starts), step):
        rows = as_bytes(tensor.pick_rows(starts[first:last])).reshape(last - first, -1)
        for start in compress(starts[first:last], rows.max(axis=1) == 0):
            if not as_bytes(tensor.read_rows(start, min(start + step, count))).any():
                return True
    return False


def _other_parts(weight: Weight) -> Iterable[tuple[str, Tensor]]:
    parts = [("zero points", weight.zeros), ("centers", weight.centers), ("codebook", weight.codebook)]
    parts += [("residual", tensor) for tensor in weight.residual or ()]
    parts += [
        ("transform", side.blocks) for side in (weight.input_transform, weight.output_transform) if side
    ]
    parts += [
        ("activation zero point", side.zero) for side in (weight.input_scale, weight.output_scale) if side
    ]
    return [(name, tensor) for name, tensor in parts if tensor is not None]


def _index_faults(weight: Weight) -> Iterator[Finding]:
    if weight.scheme.zero == "int" and weight.zeros and not isinstance(weight.zeros, PackedDownColumns):
        for _ in weight.zeros.tiles():
            pass  # the reader checks the range of unpacked zero points as it produces them
    index = read_group_index(weight)
    width = weight.scheme.cell_columns
    if index is not None and width and (fullest := int(np.bincount(index).max())) > width:
        message = "g_idx puts more columns in a group than the group size"
        file = weight.group_index.file if weight.group_index else None
        yield Finding(
            "group-index-invalid",
            "error",
            message,
            file,
            weight.name,
            str(width),
            str(fullest),
            _QUANTIZE_AGAIN,
        )
