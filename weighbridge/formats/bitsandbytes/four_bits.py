"""NF4 and FP4: codes and scales that run over the flattened matrix, regrouped by row."""

import json
import math
import re
from dataclasses import dataclass
from functools import partial

import numpy as np

from weighbridge.formats.common.reading import FLOATS, Module
from weighbridge.formats.common.settings import Settings
from weighbridge.ir.dtypes import Array, ceil_div, to_float
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import CODEBOOK4, Scheme
from weighbridge.ir.tensor import Computed, InMemory, Tensor, cast
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.fields import pack_fields

STATE = "weight.quant_state.bitsandbytes__"
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# The library's kernels have these built in, and never read `quant_map`.
_LEVELS = {
    "nf4": InMemory(
        "F32",
        [
            *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
            *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
            *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
            *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
        ],
    ),
    "fp4": InMemory("F32", np.concatenate([_FP4_MAGNITUDES, 0 - _FP4_MAGNITUDES])),
}
# `quant_storage` gives the same bytes any of these labels.
_STORAGE = ("U8", "I8", "BF16", "F16", "F32", "F64")
_STATE_KEYS = {
    "quant_type",
    "blocksize",
    "dtype",
    "shape",
    "nested_blocksize",
    "nested_dtype",
    "nested_offset",
}
_MOST_STATE_BYTES = 4096
_INDEX = re.compile(r"\d+")


@dataclass(frozen=True, slots=True)
class _State:
    kind: str
    rows: int
    columns: int
    block: int
    # The block size and the offset of double quantization.
    nested: tuple[int, float] | None


class FourBitReader:
    def __init__(self, headers_only: bool) -> None:
        self._headers_only = headers_only
        self._states: dict[object, _State] = {}

    def __call__(self, module: Module) -> Weight:
        state = self._state(module)
        rows, columns = state.rows, state.columns
        stored = module.take("weight", _STORAGE)
        if stored.nbytes != ceil_div(rows * columns, 2):
            message = f"the tensor does not hold the {rows} x {columns} codes of its quant_state"
            expected, found = (f"{size:,} bytes" for size in (ceil_div(rows * columns, 2), stored.nbytes))
            raise module.fault("tensor-shape", "weight", message, stored, expected, found)
        flat = stored.view("U8", (stored.nbytes,))
        stream = Computed("U8", (rows, ceil_div(columns, 2)), partial(_code_rows, flat, columns))
        # Blocks cross the ends of rows unless their size divides the columns.
        width, blocks = math.gcd(columns, state.block), _block_scales(module, state)
        if width == state.block:
            scales = blocks.reshape(rows, columns // width)
        else:
            spread = partial(_scale_rows, blocks, state.block, columns, width)
            scales = Computed(blocks.dtype, (rows, columns // width), spread)
        self._check_levels(module, state.kind)
        return Weight(
            module.name,
            (rows, columns),
            Scheme(CODEBOOK4, 1, width, scales.dtype),
            Codes(stream, Packing.STREAM, CODEBOOK4.bits, rows, columns),
            scales,
            codebook=_LEVELS[state.kind],
            scale_offset=state.nested[1] if state.nested else None,
        )

    def _state(self, module: Module) -> _State:
        part = next((part for part in module.tensors if part.startswith(STATE)), f"{STATE}nf4")
        tensor = module.take(part, ("U8",))
        if not self._headers_only:
            return _parse_state(module, part, tensor)
        # No header gives the shape, so one record is fetched for all layers that look alike.
        kind = (_INDEX.sub("", module.name), part, *(other.shape for other in module.tensors.values()))
        if kind not in self._states:
            self._states[kind] = _parse_state(module, part, tensor)
        return self._states[kind]

    def _check_levels(self, module: Module, kind: str) -> None:
        stored, wanted = module.take("weight.quant_map", FLOATS, (16,)), _LEVELS[kind]
        if not self._headers_only and not np.array_equal(stored.read(), cast(wanted, stored.dtype).read()):
            message = f"these are not the levels of {kind}, which the library's kernels use in any case"
            raise module.fault("codebook-invalid", "weight.quant_map", message, stored)


def _parse_state(module: Module, part: str, tensor: Tensor) -> _State:
    try:
        record = json.loads(tensor.read().tobytes()) if tensor.size <= _MOST_STATE_BYTES else None
    except (ValueError, RecursionError):
        record = None
    state = Settings(record, tensor.file or "", f"{module.name}.{part}")
    kind, shape = state.text("quant_type"), state.values.get("shape")
    if not isinstance(shape, list):
        raise state.invalid(f"{state.where}.shape must be a list", shape)
    unread = [f"the key {key[:80]!r}" for key in sorted(state.values.keys() - _STATE_KEYS)]
    unread += [f"a weight of {len(shape)} axes"] if len(shape) != 2 else []
    unread += [f"the type {kind[:80]!r}"] if kind not in _LEVELS else []
    if unread:
        raise UnsupportedError(f"{state.file}: {state.where}: bitsandbytes with {unread[0]} is not supported")
    if part != STATE + kind:
        raise state.invalid(f"{state.where}.quant_type contradicts the tensor's name", kind)
    sides = Settings(dict(zip("01", shape, strict=True)), state.file, f"{state.where}.shape")
    is_nested = state.has("nested_blocksize") or "weight.nested_absmax" in module.tensors
    return _State(
        kind,
        sides.integer("0", least=1),
        sides.integer("1", least=1),
        state.integer("blocksize", least=1),
        (state.integer("nested_blocksize", least=1), state.number("nested_offset")) if is_nested else None,
    )


def _block_scales(module: Module, state: _State) -> Tensor:
    count = ceil_div(state.rows * state.columns, state.block)
    if state.nested is None:
        return module.take("weight.absmax", FLOATS, (count,))
    codes = module.take("weight.absmax", ("U8",), (count,))
    levels = module.take("weight.nested_quant_map", FLOATS, (256,))
    peaks = module.take("weight.nested_absmax", FLOATS, (ceil_div(count, state.nested[0]),))
    return Computed("F32", (count,), partial(_nested_scales, codes, levels, peaks, *state.nested))


def _nested_scales(
    codes: Tensor, levels: Tensor, peaks: Tensor, block: int, offset: float, start: int, stop: int
) -> Array:
    """In float32, step by step, as the library computes them."""
    band = to_float(peaks.read_rows(start // block, ceil_div(stop, block)), peaks.dtype)
    own = band.take(np.arange(start, stop) // block - start // block)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(levels.read_floats().take(codes.read_rows(start, stop)) * own + np.float32(offset))


def _scale_rows(blocks: Tensor, block: int, columns: int, width: int, start: int, stop: int) -> Array:
    first = start * columns // block
    band = blocks.read_rows(first, ceil_div(stop * columns, block))
    return band.take(np.arange(start * columns, stop * columns, width) // block - first).reshape(
        -1, columns // width
    )


def _code_rows(flat: Tensor, columns: int, start: int, stop: int) -> Array:
    """The first code of a byte is in its high nibble."""
    stored = flat.read_rows(start * columns // 2, ceil_div(stop * columns, 2))
    if columns % 2 == 0:
        return np.asarray(stored * np.uint8(16) | stored >> 4).reshape(-1, columns // 2)
    fields = np.stack([stored >> 4, stored & 15], axis=1).ravel()[start % 2 :][: (stop - start) * columns]
    return pack_fields(fields.reshape(-1, columns), CODEBOOK4.bits, ceil_div(columns, 2))
