"""The GPU kernels beside a device copy, torch.matmul and Humming, and the time to check a whole model.

Run `python -m benchmarks.gpu` on a CUDA machine with the `gpu` extra. It needs 4 GB of temporary space.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import weighbridge
from weighbridge.inference.linear import PackedLinear
from weighbridge.kernels.humming import HummingKernel
from weighbridge.kernels.triton import launch

LLAMA_8B = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}
BLOCKS, BLOCKS_A_SHARD, GROUP = 32, 16, 128
# Each timing cycles through this many weights, so that none is still in the GPU's cache.
COPIES = 16
BATCHES = (1, 16, 64, 256, 2048)


def write_checkpoint(folder, blocks):
    """Random W4 g128 in Humming's format."""
    weight_map = {}
    for first in range(0, blocks, BLOCKS_A_SHARD):
        tensors, file = {}, f"model-{first:05}.safetensors"
        for block in range(first, min(first + BLOCKS_A_SHARD, blocks)):
            for part, (rows, columns) in LLAMA_8B.items():
                name = f"model.layers.{block}.{part}"
                codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device="cuda")
                scales = 0.002 + 0.004 * torch.rand(rows, columns // GROUP)
                tensors |= {
                    f"{name}.weight": codes.view(torch.int32),
                    f"{name}.weight_scale": scales.bfloat16(),
                }
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    quantization = {"quant_method": "humming", "weight_dtype": "uint4", "weight_scale_group_size": GROUP}
    (folder / "config.json").write_text(
        json.dumps({"torch_dtype": "bfloat16", "quantization_config": quantization})
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def microseconds(calls):
    """The median time of a call, replayed from a CUDA graph so that Python's share is left out."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(30):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / len(calls))
    return statistics.median(times)


def time_kernels(folder):
    checkpoint = weighbridge.open(folder)
    names = [f"model.layers.{block}.mlp.gate_proj" for block in range(COPIES)]
    ours = [PackedLinear(checkpoint.weights[name], dtype=torch.bfloat16, device="cuda") for name in names]
    humming = [HummingKernel(folder, name).start(BATCHES) for name in names]
    dense = [launch.dequantize(layer.packed, torch.bfloat16) for layer in ours]

    spare = torch.empty_like(dense[0])
    copy = microseconds([partial(spare.copy_, matrix) for matrix in dense])
    decode = microseconds([partial(launch.dequantize, layer.packed, torch.bfloat16) for layer in ours])
    weight = checkpoint.weights[names[0]]
    copy_rate = 2 * spare.nbytes / copy / 1000
    decode_rate = (weight.codes.tensor.nbytes + weight.scales.nbytes + spare.nbytes) / decode / 1000
    print(f"device copy  {copy:6.1f} us  {copy_rate:5.0f} GB/s read and written")
    print(
        f"dequantize   {decode:6.1f} us  {decode_rate:5.0f} GB/s, {decode_rate / copy_rate:.0%} of the copy"
    )

    print("14336 x 4096, us   Triton  bf16 matmul  Humming")
    for tokens in BATCHES:
        inputs = torch.randn(tokens, 4096, dtype=torch.bfloat16, device="cuda")
        matmuls = [partial(torch.nn.functional.linear, weight=matrix) for matrix in dense]
        wanted = matmuls[0](inputs).float()
        times = []
        for layers in (ours, matmuls, humming):
            if not (layers[0](inputs) - wanted).norm() < 0.01 * wanted.norm():
                raise SystemExit("the kernels disagree, so their times mean nothing")
            times.append(microseconds([partial(layer, inputs) for layer in layers]))
        print(f"M = {tokens:<12} {times[0]:8.1f} {times[1]:12.1f} {times[2]:8.1f}")


def time_check(folder, backend):
    """The whole command, in a new process with every compiler's cache empty."""
    with tempfile.TemporaryDirectory() as caches:
        variables = {f"{tool}_CACHE_DIR": f"{caches}/{tool}" for tool in ("HUMMING", "TRITON", "NUMBA")}
        command = [sys.executable, "-m", "weighbridge", "verify", folder, "--checks", "forward"]
        start = time.perf_counter()
        subprocess.run([*command, "--backend", backend], env=os.environ | variables, check=True)
        print(f"verify --backend {backend}: {time.perf_counter() - start:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backends", nargs="*", default=["humming"], help="those that the whole check is timed on"
    )
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores, torch {torch.__version__}")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), BLOCKS if arguments.backends else COPIES)
        time_kernels(Path(name))
        for backend in arguments.backends:
            time_check(name, backend)


if __name__ == "__main__":
    main()
