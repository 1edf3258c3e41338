"""The codec in plain float64 NumPy, one bit at a time. It shares only the tables with the fast paths."""

import numpy as np

from weighbridge.ir.dtypes import MODEL_DTYPES, NUMPY, Array
from weighbridge.kernels.kv.quantizer import FLOAT16_MAX, Quantizer


def rotate(quantizer: Quantizer, vectors: Array) -> tuple[Array, Array]:
    """The rotated unit coordinates of `[count, dim]` vectors, and their norms."""
    vectors = vectors.astype(np.float64)
    norms = np.sqrt((vectors**2).sum(1))
    divisors = np.maximum(norms, quantizer.norm_floor) + quantizer.norm_offset
    return vectors / divisors[:, None] @ quantizer.matrix.T.astype(np.float64), norms


def encode(quantizer: Quantizer, vectors: Array) -> Array:
    coordinates, norms = rotate(quantizer, vectors)
    indices = (coordinates[..., None] > quantizer.edges).sum(-1)
    stream = (indices[..., None] >> _bit_places(quantizer) & 1).reshape(len(vectors), -1)
    packed = np.packbits(stream, axis=1, bitorder="big" if quantizer.msb_first else "little")
    norm_type = _norm_type(quantizer)
    stored = (np.minimum(norms, FLOAT16_MAX) if norm_type == np.float16 else norms).astype(norm_type)
    return np.concatenate([packed, stored[:, None].view(np.uint8)], axis=1)


def unpack(quantizer: Quantizer, records: Array) -> tuple[Array, Array]:
    """The indices and the norms of `[count, record_bytes]` records."""
    packed, norm_bytes = np.split(records, [quantizer.index_bytes], axis=1)
    stream = np.unpackbits(packed, axis=1, bitorder="big" if quantizer.msb_first else "little")
    digits = stream[:, : quantizer.dim * quantizer.bits].reshape(-1, quantizer.dim, quantizer.bits)
    norms = np.ascontiguousarray(norm_bytes).view(_norm_type(quantizer))[:, 0]
    return (digits << _bit_places(quantizer)).sum(-1), norms.astype(np.float64)


def decode(quantizer: Quantizer, records: Array) -> Array:
    indices, norms = unpack(quantizer, records)
    return np.asarray(norms[:, None] * quantizer.levels[indices] @ quantizer.matrix.astype(np.float64))


def count_wrong_records(quantizer: Quantizer, vectors: Array, records: Array) -> int:
    """How many records are not the encoding of their vector, beyond what float32 arithmetic explains."""
    coordinates, _ = rotate(quantizer, vectors)
    indices, norms = unpack(quantizer, records)
    _, true_norms = unpack(quantizer, encode(quantizer, vectors))
    margin = 1e-5 * float(np.linalg.norm(quantizer.matrix[0]))
    bounds = np.concatenate([[-np.inf], quantizer.edges, [np.inf]])
    in_cell = (bounds[indices] - margin <= coordinates) & (coordinates <= bounds[indices + 1] + margin)
    last_place = 2.0**-7 if quantizer.norm_dtype.itemsize == 2 else 1e-5
    return int((~(in_cell.all(1) & np.isclose(norms, true_norms, rtol=last_place, atol=1e-18))).sum())


def _bit_places(quantizer: Quantizer) -> Array:
    places = np.arange(quantizer.bits)
    return places[::-1] if quantizer.msb_first else places


def _norm_type(quantizer: Quantizer) -> np.dtype[np.generic]:
    return NUMPY[MODEL_DTYPES[str(quantizer.norm_dtype).removeprefix("torch.")]]
