"""How long `weighbridge audit` takes, as a whole process: on many tensors, and against a plain read.

python -m benchmarks.audit [--gigabytes 4] [--folder DIR]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.storage.containers.safetensors import lay_out

RUNS = 2
SCHEMES = {
    "w4a16-g128": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
    "nvfp4a16": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    "fp8": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "dense": None,
}
FORMATS = {"w4a16-g128": "pack-quantized", "nvfp4a16": "nvfp4-pack-quantized", "fp8": "naive-quantized"}
rng = np.random.default_rng(0)


def module(scheme: str, rows: int, columns: int) -> dict[str, Tensor]:
    def scales(dtype: str, width: int, size: float) -> Tensor:
        return InMemory(dtype, size * (1 + rng.random((rows, width), np.float32)))

    def noise(width: int, dtype: str, mask: int = 255) -> Tensor:
        data = np.frombuffer(rng.bytes(rows * width), np.uint8).reshape(rows, width) & mask
        return InMemory("U8", data).view(dtype, (rows, width // {"I32": 4, "BF16": 2}.get(dtype, 1)))

    if scheme == "dense":
        return {"weight": noise(2 * columns, "BF16", 0xBE)}
    if scheme == "fp8":
        return {"weight": noise(columns, "F8_E4M3", 0xFE), "weight_scale": scales("BF16", 1, 1e-4)}
    if scheme == "nvfp4a16":
        return {
            "weight_packed": noise(columns // 2, "U8"),
            "weight_scale": scales("F8_E4M3", columns // 16, 100),
            "weight_global_scale": InMemory("F32", [1e4]),
        }
    return {
        "weight_packed": noise(columns // 2, "I32"),
        "weight_scale": scales("BF16", columns // 128, 1e-3),
        "weight_shape": InMemory("I64", [rows, columns]),
    }


def write(folder: Path, scheme: str, layer: dict[str, dict[str, Tensor]], layers: int) -> int:
    """One shard a layer. Returns the number of tensors."""
    index = {}
    for number in range(layers):
        shard = f"model-{number + 1:05}-of-{layers:05}.safetensors"
        tensors = {
            f"model.layers.{number}.{name}.{part}": tensor
            for name, parts in layer.items()
            for part, tensor in parts.items()
        }
        header, offsets = lay_out(tensors)
        with (folder / shard).open("wb") as file:
            file.write(header)
            file.writelines(tensors[name].read().tobytes() for name in offsets)
            file.flush()
            os.fsync(file.fileno())
        index |= dict.fromkeys(tensors, shard)
    config: dict[str, object] = {"num_hidden_layers": layers}
    if weights := SCHEMES[scheme]:
        labels = {"format": FORMATS[scheme], "quantization_status": "compressed"}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "config_groups": groups,
        } | labels
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return len(index)


def measure(command: list[object], evict: list[Path]) -> tuple[float, float]:
    """The wall and CPU seconds of the fastest run."""

    def runs() -> Iterator[tuple[float, float]]:
        for _ in range(RUNS):
            for path in evict:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            used, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            yield time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used

    return min(runs())


def audit(folder: Path, *options: str) -> list[object]:
    return [sys.executable, "-m", "weighbridge", "audit", folder, *options]


def many_tensors(folder: Path) -> None:
    parts = module("w4a16-g128", 8, 128)
    layer = {f"mlp.experts.{e}.{name}_proj": parts for e in range(256) for name in ("gate", "up", "down")}
    tensors = write(folder, "w4a16-g128", layer, 44)
    for options in (["--headers-only"], []):
        wall, cpu = measure(audit(folder, *options), [])
        print(f"{tensors:,} tensors, {'headers' if options else 'full'}: {wall:.2f} s ({cpu:.2f} s of CPU)")


def against_reading(folder: Path, scheme: str, gigabytes: float, start_up: float) -> None:
    shapes = {"self_attn.q": (4096, 4096), "self_attn.k": (1024, 4096), "self_attn.v": (1024, 4096)}
    shapes |= {"self_attn.o": (4096, 4096), "mlp.gate": (14336, 4096), "mlp.up": (14336, 4096)}
    layer = {
        f"{name}_proj": module(scheme, *shape)
        for name, shape in (shapes | {"mlp.down": (4096, 14336)}).items()
    }
    size = sum(tensor.nbytes for parts in layer.values() for tensor in parts.values())
    layers = max(round(gigabytes * 1e9 / size), 1)
    write(folder, scheme, layer, layers)
    shards = sorted(folder.glob("*.safetensors"))
    for cache, evict in (("cold", shards), ("warm", [])):
        (read, _), (wall, cpu) = measure(["cat", *shards], evict), measure(audit(folder), evict)
        print(
            f"{scheme}, {layers * size / 1e9:.1f} GB, {cache} cache: audit {wall:.2f} s ({cpu:.2f} s CPU), "
            f"cat {read:.2f} s, ratio {wall / read:.2f} ({(wall - start_up) / read:.2f} without start-up)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="the size of each large checkpoint")
    parser.add_argument("--folder", help="where to write them; default: the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        write(Path(folder), "dense", {"mlp.up_proj": module("dense", 8, 8)}, 1)
        start_up, cpu = measure(audit(Path(folder)), [])
        print(f"start-up, as the audit of one tensor: {start_up:.2f} s ({cpu:.2f} s of CPU)")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        many_tensors(Path(folder))
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            against_reading(Path(folder), scheme, arguments.gigabytes, start_up)


if __name__ == "__main__":
    main()
