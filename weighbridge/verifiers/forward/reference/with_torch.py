"""The reference on a GPU: torch's own operations on the stored tensors, in float64."""

from collections.abc import Iterator

import numpy as np
import torch

from weighbridge.ir.dtypes import Array
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.forward.reference.bands import (
    WITNESSED_ROWS,
    Band,
    Layout,
    cell_of_column,
    level_table,
    read_bands,
    witness,
)


def to_device(values: Array, device: str) -> torch.Tensor:
    return torch.from_numpy(np.require(values, requirements="W")).to(device)


def decode_bands(weight: Weight, weights_a_band: int, device: str) -> Iterator[tuple[int, torch.Tensor]]:
    """Bands of Q with their first rows. Each is the caller's to change."""
    table, cells = level_table(weight), to_device(cell_of_column(weight), device)
    levels = None if table is None else to_device(table, device)
    for band in read_bands(weight, weights_a_band):
        codes = _unpack(Layout.of(weight.codes), to_device(band.lines, device), weight.used_columns)
        values = codes.double() if levels is None else levels[codes.int()]
        _apply_cells(values, band, cells, device)
        if weight.global_scale is not None and band.factors is not None:
            factors = to_device(band.factors, device)[:, None]
            values = values.div_(factors) if weight.global_scale.divides else values.mul_(factors)
        if band.stop == weight.shape[0]:
            witness(weight, values[-WITNESSED_ROWS:].cpu().numpy())
        yield band.start, values


def _unpack(layout: Layout, lines: torch.Tensor, columns: int) -> torch.Tensor:
    data = lines.contiguous().view(-1).view(torch.uint8).reshape(len(lines), -1)
    data = torch.nn.functional.pad(data, (0, layout.line_bytes(columns) - data.shape[1]))
    integers = data
    if layout.size > 1:
        integers = data[:, :: layout.size].long()
        for byte in range(1, layout.size):
            integers |= data[:, byte :: layout.size].long() << 8 * byte
    places = torch.arange(layout.count, dtype=integers.dtype, device=data.device) * layout.bits
    codes = torch.stack([integers[:, :, None] >> (places + shift) for shift in layout.shifts], 1)
    codes = codes.add_(layout.offset).bitwise_and_((1 << layout.bits) - 1)
    return codes.reshape(len(lines) * len(layout.shifts), -1)[:, :columns]


def _apply_cells(values: torch.Tensor, band: Band, cells: torch.Tensor, device: str) -> None:
    cell_row = to_device(band.cell_row, device)[:, None]
    for part, apply in ((band.zeros, values.sub_), (band.scales, values.mul_), (band.centers, values.add_)):
        if part is not None:
            apply(to_device(part, device)[cell_row, cells])
