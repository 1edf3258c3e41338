"""Element types, by their safetensors names."""

import ctypes
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SCALAR_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "C64": np.complex64,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "BOOL": np.bool_,
    # NumPy has no type for these two, so their arrays hold raw bytes.
    "F8_E5M3": np.uint8,
    "F4_X2": np.uint8,
}
NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _SCALAR_TYPES.items()}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in NUMPY.items()}

MODEL_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
CONFIG_NAMES = {dtype: name for name, dtype in MODEL_DTYPES.items()}
DENSE_FLOATS = ("BF16", "F16", "F32", "F64")
MANTISSA_BITS = {"BF16": 7, "F16": 10, "F32": 23, "F64": 52}
# Copying so many takes less time than calling a NumPy function.
_FEW_BYTES = 16 << 10
# One pass without the GIL, where NumPy takes two and a temporary.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@cache
def _byte_values(dtype: str) -> Array:
    codes = np.arange(256, dtype=np.uint8)
    if dtype == "F8_E5M3":
        exponent, mantissa = (codes >> 3).astype(np.int32), codes & 7
        return np.asarray(np.ldexp(mantissa / 8 + (exponent > 0), np.maximum(exponent, 1) - 15), np.float32)
    with np.errstate(invalid="ignore"):
        return codes.view(NUMPY[dtype]).astype(np.float32)


def to_float(values: Array, dtype: str, precision: type = np.float32) -> Array:
    """The numbers that stored values of `dtype` stand for."""
    if dtype.startswith("F8_"):
        values = np.asarray(_byte_values(dtype).take(values.view(np.uint8)))
    with np.errstate(invalid="ignore", over="ignore"):
        return values.astype(precision, copy=False)


def round_to(values: Array, dtype: str) -> Array:
    """Round to nearest, ties to even. What is out of range becomes infinite or NaN, for callers to check."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(NUMPY[dtype], copy=False)


def as_bytes(values: Array) -> Array:
    """A flat uint8 view of an array, or of a contiguous copy."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def same_bytes(first: Array, second: Array) -> bool:
    if first.nbytes <= _FEW_BYTES:
        return first.tobytes() == second.tobytes()
    left, right = as_bytes(first), as_bytes(second)
    return left.size == right.size and _memcmp(left.ctypes.data, right.ctypes.data, left.size) == 0


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
