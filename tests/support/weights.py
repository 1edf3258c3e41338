"""Random weights of any scheme and packing, built without the product's packing code."""

import numpy as np

from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.reference import levels
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.transform import Transform, hadamard
from weighbridge.ir.weight import Codes, Factor, Packing, Weight


def bit_stream(values, bits, row_bytes):
    planes = (values[:, :, None] >> np.arange(bits)) & 1
    stream = np.packbits(planes.reshape(len(values), -1).astype(np.uint8), axis=1, bitorder="little")
    return np.ascontiguousarray(np.pad(stream, ((0, 0), (0, row_bytes - stream.shape[1]))))


def pack(values, bits, packing=Packing.STREAM):
    rows, columns = values.shape
    words = bit_stream(values, bits, 4 * ceil_div(columns * bits, 32)).view(np.int32)
    if packing is Packing.STREAM:
        tensor = InMemory("I32", words)
    elif packing is Packing.COLUMN_STREAM:
        tensor = InMemory("I32", words.T.copy())
    elif packing is Packing.SIGNED_BYTES:
        tensor = InMemory("I8", values.astype(np.int16) - 2 ** (bits - 1))
    elif packing is Packing.PADDED_WORDS:
        per_word = 32 // bits
        padded = np.pad(values, ((0, 0), (0, -columns % per_word))).reshape(-1, per_word)
        tensor = InMemory("I32", bit_stream(padded, bits, 4).view(np.int32).reshape(rows, -1))
    else:
        shuffled = values.T.reshape(columns, -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(columns, rows)
        tensor = InMemory("I32", bit_stream(shuffled, 4, rows // 2).view(np.int32))
    return Codes(tensor, packing, bits, rows, columns)


def random_transform(kind, width, rng):
    if kind is None:
        return None
    if kind.name == "hadamard":
        return hadamard(kind.size)
    count = width // kind.size if kind.name in ("per-block", "diagonal") else 1
    blocks = np.linalg.qr(rng.normal(size=(count, kind.size, kind.size)))[0]
    return Transform(kind, InMemory("F32", blocks * rng.uniform(0.8, 1.2, (count, 1, 1))))


def random_weight(scheme, shape, seed=0, packing=Packing.STREAM, name="layer", code_range=None):
    rng = np.random.default_rng(seed)
    rows, columns = shape
    element = scheme.element
    block = scheme.input_transform.size if scheme.input_transform else 1
    stored = ceil_div(columns, block) * block
    if scheme.centered and not scheme.is_affine:
        stored = ceil_div(stored, scheme.cell_columns) * scheme.cell_columns
    values = rng.integers(*(code_range or (0, 2**element.bits)), (rows, stored))
    peak = 2 ** (element.bits - 1)
    if element.kind == "float":
        values[np.isnan(levels(element)[values])] = 1
        peak = np.nanmax(levels(element))
    grid = scheme.grid(rows, stored)
    size = 1.0 if scheme.global_scale else 0.1 / peak
    scales = size * rng.uniform(0.5, 2, grid)
    zeros = {
        None: None,
        "int": InMemory("U8", rng.integers(*(code_range or (0, 2**element.bits)), grid)),
        "float": InMemory("BF16", rng.uniform(0, 2**element.bits, grid)),
    }[scheme.zero]
    centers = InMemory("F16", rng.normal(0, 0.01, grid)) if scheme.is_affine else None
    if scheme.is_affine:
        zeros = InMemory("U8", np.zeros(grid))
        centers = InMemory(scheme.scale_dtype, centers.read_floats() - peak * scales)
    factor = None
    if scheme.global_scale:
        count = rows if scheme.global_scale == "row" else 1
        factor = Factor(InMemory("BF16" if count > 1 else "F32", rng.uniform(0.05, 0.1, count) / peak))
    rank = scheme.residual_rank
    return Weight(
        name,
        shape,
        scheme,
        pack(values, element.bits, packing),
        InMemory(scheme.scale_dtype, scales),
        zeros=zeros,
        centers=centers or (InMemory("F16", rng.normal(0, 0.01, grid)) if scheme.centered else None),
        codebook=InMemory("F16", np.sort(rng.normal(size=2**element.bits)))
        if element.kind == "codebook"
        else None,
        global_scale=factor,
        group_index=InMemory("I32", rng.permutation(columns) // scheme.cell_columns)
        if scheme.reordered
        else None,
        input_transform=random_transform(scheme.input_transform, stored, rng),
        output_transform=random_transform(scheme.output_transform, rows, rng),
        residual=tuple(InMemory("F16", rng.normal(0, 0.05, part)) for part in ((rows, rank), (rank, columns)))
        if rank
        else None,
    )
