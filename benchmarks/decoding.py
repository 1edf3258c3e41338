"""The CPU decode kernels on one core, from packed codes in memory to bfloat16 tiles."""

import time
from dataclasses import replace

import numpy as np

from benchmarks.inputs import W4, pools_for, quantized
from weighbridge.converters.planning.named_schemes import MXFP4, NVFP4, codebook_scheme
from weighbridge.ir.scheme import FP6, FP8, WHOLE, Scheme, integer
from weighbridge.ir.tensor import InMemory, spans
from weighbridge.ir.weight import Packing, Weight
from weighbridge.kernels.decode import load_band

SHAPE = (2048, 4096)
SCHEMES = [
    *(replace(W4, element=integer(bits)) for bits in range(1, 9)),
    replace(W4, cell_columns=32, zero="int"),
    replace(W4, zero="int", reordered=True),
    Scheme(FP8, 1, WHOLE, "BF16"),
    Scheme(FP8, 128, 128, "F32"),
    replace(MXFP4, element=FP6),
    NVFP4,
    MXFP4,
    replace(codebook_scheme(128), input_transform=None),
]


def sample(scheme: Scheme) -> Weight:
    element = scheme.element if scheme.element.kind != "codebook" else integer(3)
    plain = replace(scheme, element=element, reordered=False, centered=False)
    weight = quantized("layer", SHAPE, plain, Packing.STREAM, pools_for(scheme))
    order = np.random.default_rng(0).permutation(SHAPE[1]) // 128
    return replace(
        weight,
        scheme=scheme,
        group_index=InMemory("I32", order) if scheme.reordered else None,
        centers=weight.scales if scheme.centered else None,
        codebook=InMemory("F16", np.arange(8)) if scheme.centered else None,
    )


def main() -> None:
    print("| kernel | billion weights a second |\n| --- | --- |")
    for scheme in SCHEMES:
        band, times = load_band(sample(scheme), 0, SHAPE[0]), []
        for _ in range(12):
            start = time.perf_counter()
            for rows in spans(0, SHAPE[0], 64):
                band.decode(*rows, "BF16")
            times.append(time.perf_counter() - start)
        print(f"| {scheme} | {SHAPE[0] * SHAPE[1] / np.median(times) / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
