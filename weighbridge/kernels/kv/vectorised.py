"""The codec in whole-tensor torch operations, for a CPU or any device without Triton."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from weighbridge.ir.tensor import spans
from weighbridge.kernels.kv.quantizer import FLOAT16_MAX, Quantizer

# On a CPU, the temporaries of a tile of this many coordinates stay in cache.
_TILE = 1 << 17


class TorchKernels:
    name = "torch"

    def __init__(self, quantizer: Quantizer, device: torch.device) -> None:
        self.quantizer, self.device = quantizer, device
        self.dim, self.record_bytes = quantizer.dim, quantizer.record_bytes
        self.matrix, self._levels, self._edges = (
            torch.from_numpy(table).to(device)
            for table in (quantizer.matrix, quantizer.levels, quantizer.edges)
        )
        self._tile_rows = (_TILE if device.type == "cpu" else _TILE << 7) // self.dim
        bits = quantizer.bits
        # A word is the fewest whole bytes that hold whole indices.
        word_bytes = bits // (bits & -bits)
        self._byte_shifts = self._shifts(word_bytes, 8)
        self._index_shifts = self._shifts(word_bytes * 8 // bits, bits)
        self._byte_levels = None
        if word_bytes == 1:
            every_byte = torch.arange(256, device=device)[:, None]
            self._byte_levels = self._levels[every_byte >> self._index_shifts & (2**bits - 1)]

    def encode(self, vectors: Tensor) -> Tensor:
        """`[..., dim]` floats to `[..., record_bytes]` bytes."""
        rows = vectors.detach().reshape(-1, self.dim)
        records = torch.empty((len(rows), self.record_bytes), dtype=torch.uint8, device=rows.device)
        for start, stop in spans(0, len(rows), self._tile_rows):
            self._encode_tile(rows[start:stop].float(), records[start:stop])
        return records.view(*vectors.shape[:-1], self.record_bytes)

    def decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        rows = records.reshape(-1, self.record_bytes)
        vectors = torch.empty((len(rows), self.dim), dtype=dtype, device=rows.device)
        for start, stop in spans(0, len(rows), self._tile_rows):
            tile = rows[start:stop]
            torch.mul(product(self._look_up(tile), self.matrix), self._norms(tile), out=vectors[start:stop])
        return vectors.view(*records.shape[:-1], self.dim)

    def scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        """`[heads, rows, dim]` against `[heads, tokens, record_bytes]`, as float32 `[heads, rows, tokens]`.

        The queries are rotated, and the keys never rotated back.
        """
        heads, tokens = records.shape[:2]
        rotated = product(queries.detach().float(), self.matrix.T) * scale
        result = torch.empty((heads, queries.shape[1], tokens), dtype=torch.float32, device=records.device)
        for start, stop in spans(0, tokens, 4 * self._tile_rows // max(heads, 1)):
            tile = records[:, start:stop].reshape(-1, self.record_bytes)
            levels = self._look_up(tile).view(heads, stop - start, self.dim)
            norms = self._norms(tile).view(heads, 1, stop - start)
            torch.mul(product(rotated, levels.mT), norms, out=result[:, :, start:stop])
        return result

    def _encode_tile(self, vectors: Tensor, records: Tensor) -> None:
        quantizer = self.quantizer
        norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
        units = vectors / (norms.clamp(min=quantizer.norm_floor) + quantizer.norm_offset)
        indices = self._find_cells(product(units, self.matrix.T))
        if spare := -self.dim % len(self._index_shifts):
            indices = pad(indices, (0, spare))
        groups = indices.view(len(vectors), -1, len(self._index_shifts))
        packed = _split(_join(groups, self._index_shifts), self._byte_shifts)
        records[:, : quantizer.index_bytes] = packed[:, : quantizer.index_bytes]
        if quantizer.norm_dtype == torch.float16:
            norms = norms.clamp(max=FLOAT16_MAX)
        records[:, quantizer.index_bytes :] = norms.to(quantizer.norm_dtype).view(torch.uint8)

    def _find_cells(self, coordinates: Tensor) -> Tensor:
        if len(self._edges) > 15 or coordinates.numel() < 4096:
            return torch.bucketize(coordinates, self._edges, out_int32=True).to(torch.uint8)
        # A pass for each edge is vectorised, which a binary search is not.
        counts, is_above = torch.zeros_like(coordinates), torch.empty_like(coordinates)
        for edge in self.quantizer.edges.tolist():
            counts += torch.gt(coordinates, edge, out=is_above)
        return counts.to(torch.int32).to(torch.uint8)

    def _look_up(self, records: Tensor) -> Tensor:
        packed = records[:, : self.quantizer.index_bytes]
        if self._byte_levels is not None:
            levels = self._byte_levels.index_select(0, packed.int().reshape(-1))
        else:
            padded = pad(packed, (0, -packed.shape[1] % len(self._byte_shifts)))
            words = _join(padded.reshape(len(records), -1, len(self._byte_shifts)), self._byte_shifts)
            indices = _split(words, self._index_shifts) & (len(self._levels) - 1)
            levels = self._levels.index_select(0, indices.view(-1))
        return levels.view(len(records), -1)[:, : self.dim]

    def _norms(self, records: Tensor) -> Tensor:
        stored = records[:, self.quantizer.index_bytes :].clone(memory_format=torch.contiguous_format)
        return stored.view(self.quantizer.norm_dtype).float()

    def _shifts(self, count: int, width: int) -> Tensor:
        dtype = torch.int32 if count * width < 32 else torch.int64
        shifts = torch.arange(count, device=self.device, dtype=dtype) * width
        return shifts.flip(0) if self.quantizer.msb_first else shifts


def product(left: Tensor, right: Tensor) -> Tensor:
    """A float32 product. Giving `out` keeps autocast from lowering the precision."""
    return torch.matmul(left, right, out=left.new_empty((*left.shape[:-1], right.shape[-1])))


def _join(fields: Tensor, shifts: Tensor) -> Tensor:
    words = fields[..., 0].to(shifts.dtype) << shifts[0]
    for place in range(1, len(shifts)):
        words |= fields[..., place].to(shifts.dtype) << shifts[place]
    return words


def _split(words: Tensor, shifts: Tensor) -> Tensor:
    """Each field in the low bits of a number of its own. The higher bits are not cleared."""
    return (words[..., None] >> shifts).flatten(1)
