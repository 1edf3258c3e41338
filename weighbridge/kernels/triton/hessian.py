"""`total += inputs.T @ inputs`, for the tiles that touch the upper triangle."""

import torch
import triton
import triton.language as tl

from weighbridge.ir.dtypes import ceil_div
from weighbridge.kernels.triton.tile import jit

_TILE, _BAND = 128, 8
# Tensor cores truncate as they add, which biases a long sum. So each launch takes only this many tokens.
_TOKENS_A_LAUNCH = 2048


@jit
def _gram_program(
    inputs: tl.tensor,
    total: tl.tensor,
    tokens: int,
    width: int,
    tile: tl.constexpr,
    band: tl.constexpr,
    depth: tl.constexpr,
    widened: tl.constexpr,
) -> None:
    # Neighbouring programs take a band of tile rows, so that they share their inputs in the cache.
    tile_row = tl.program_id(1) * band + tl.program_id(0) % band
    tile_column = tl.program_id(0) // band
    if tile_row <= tile_column:
        rows, columns = tile_row * tile + tl.arange(0, tile), tile_column * tile + tl.arange(0, tile)
        sums = tl.zeros((tile, tile), tl.float32)
        for first in range(0, tokens, depth):
            token = first + tl.arange(0, depth)[:, None]
            left = tl.load(inputs + token * width + rows, (token < tokens) & (rows < width), other=0.0)
            right = tl.load(inputs + token * width + columns, (token < tokens) & (columns < width), other=0.0)
            if widened:
                sums = tl.dot(
                    tl.trans(left.to(tl.float32)), right.to(tl.float32), sums, input_precision="tf32x3"
                )
            else:
                sums = tl.dot(tl.trans(left), right, sums)
        places = total + rows.to(tl.int64)[:, None] * width + columns
        inside = (rows < width)[:, None] & (columns < width)
        tl.store(places, tl.load(places, inside) + sums, inside)


def add_gram(total: torch.Tensor, inputs: torch.Tensor) -> None:
    """The caller has checked that `total` is contiguous float32, square, and as wide as `inputs`."""
    width = inputs.shape[1]
    tiles = ceil_div(width, _TILE)
    # The interpreter multiplies bfloat16 matrices wrongly.
    widened = inputs.dtype == torch.float32 or triton.knobs.runtime.interpret
    with torch.cuda.device_of(inputs):
        for part in inputs.contiguous().split(_TOKENS_A_LAUNCH):
            _gram_program[(tiles * _BAND, ceil_div(tiles, _BAND))](
                part,
                total,
                len(part),
                width,
                _TILE,
                _BAND,
                32 if widened else 64,
                widened,
                num_warps=8,
                num_stages=3,
            )
