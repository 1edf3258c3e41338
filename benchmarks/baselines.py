"""What Weighbridge is timed against. Each runs in a process of its own."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_COMPILER_CACHES = (
    "HUMMING_CACHE_DIR",
    "HUMMING_TMP_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
)


def compressed_tensors(kind: str, source: str, destination: str) -> None:
    import torch
    from compressed_tensors.entrypoints import convert

    if kind == "dense":
        ignore = ["re:.*embed_tokens", "re:.*norm"]
        converter = convert.CompressedTensorsDequantizer(source, ignore=ignore, dtype=torch.bfloat16)
    elif kind == "fp8":
        converter = convert.FP8Converter.from_pretrained(source)
    elif kind == "fp8-dense":
        converter = convert.FP8BlockDequantizer.from_pretrained(source)
    elif kind == "awq":
        converter = convert.AutoAWQConverter.from_pretrained(source)
    else:
        converter = convert.ModelOptNvfp4Converter(
            targets=["Linear"], ignore=["lm_head", "re:.*embed_tokens"]
        )
    convert.convert_checkpoint(source, destination, converter, max_workers=os.cpu_count(), device="cpu")


def llm_compressor(scheme: str, source: str, destination: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(source, destination, scheme, ignore=["lm_head", "re:.*embed_tokens"], device="cuda:0")


def write(count: str, destination: str) -> None:
    block = os.urandom(1 << 20)
    os.mkdir(destination)
    with open(Path(destination, "bytes"), "wb", buffering=0) as file:
        for _ in range(int(count) >> 20):
            file.write(block)


def copy_shards(source: str, destination: str) -> None:
    os.mkdir(destination)
    copies = [subprocess.Popen(["cp", file, destination]) for file in Path(source).iterdir()]
    sys.exit(max(copy.wait() for copy in copies))


def with_empty_caches(folder: str, *command: str) -> None:
    for name in _COMPILER_CACHES:
        os.environ[name] = os.path.join(folder, name)
        os.makedirs(os.environ[name])
    os.execv(command[0], command)


def sha256(*folders: str) -> None:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(digest, (path for folder in folders for path in Path(folder).iterdir())))


if __name__ == "__main__":
    baselines = {
        each.__name__: each
        for each in (compressed_tensors, llm_compressor, write, copy_shards, with_empty_caches, sha256)
    }
    baselines[sys.argv[1].replace("-", "_")](*sys.argv[2:])
