"""Conversions and checks on a server with many cores and a GPU, in memory, beside their baselines and peers.

    python -m benchmarks.host [--folder /dev/shm] [--layers 32] [--repeats 3] [--peer-path DIR] [SECTION ...]

The input has Llama-8B's layer shapes. Every row is a fresh process. Rows that need a GPU, Humming or
llm-compressor say so where those are missing.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from benchmarks.timing import BASELINE, HEADER, OURS, Bench

Commands = dict[str, tuple[object, ...]]
SHARDS = 16
WEIGHTS_A_LAYER = 218_103_808
# Ours, and llm-compressor's name for the same.
SCHEMES = {"fp8": "FP8_DYNAMIC", "w4a16-g128": "W4A16", "nvfp4a16": "NVFP4A16"}


@dataclass
class Host:
    bench: Bench
    layers: int
    peer_path: str | None
    has_gpu: bool = shutil.which("nvidia-smi") is not None

    def generate(self, kind: str, layers: int | None = None) -> Path:
        bits = 16 if kind == "dense" else 4.125
        return self.bench.generate(kind, (layers or self.layers) * WEIGHTS_A_LAYER * bits / 8e9, SHARDS)

    def warm_up(self, kind: str, commands: Commands) -> None:
        """Compiles the kernels on one layer, and then makes the full input."""
        self.generate(kind, 1)
        for command in commands.values():
            self.bench.run(command)
        self.generate(kind)

    def given(self, need: str, is_met: bool, commands: Commands) -> Commands:
        for name in () if is_met else commands:
            print(f"| | {name} | not run: it needs {need} | | |", flush=True)
        return commands if is_met else {}

    def peer(self, scheme: str) -> Commands:
        paths = os.pathsep.join(filter(None, (self.peer_path, os.environ.get("PYTHONPATH"))))
        command = (*BASELINE, "llm-compressor", scheme, self.bench.folder / "input", self.bench.output)
        is_there = self.peer_path and PathFinder.find_spec("llmcompressor", [self.peer_path])
        return self.given(
            "llm-compressor and a GPU",
            self.has_gpu and bool(is_there or find_spec("llmcompressor")),
            {"llm-compressor's `model_free_ptq`, on the GPU": ("env", f"PYTHONPATH={paths}", *command)},
        )


def conversions(host: Host) -> None:
    bench, source = host.bench, host.bench.folder / "input"
    ours = {f"to {to}": bench.convert(to) for to in ("humming", "gptq", "awq")}
    ours["to gguf"] = (*OURS, "convert", source, bench.output / "model.gguf")
    dense = {"to dense": bench.convert("dense")}
    host.warm_up("w4", ours | dense)
    at_once = {"one `cp` for each shard, all at once": (*BASELINE, "copy-shards", source, bench.output)}
    bench.compare("W4", bench.copy() | at_once | ours)
    library = host.given("compressed-tensors", bool(find_spec("compressed_tensors")), bench.library("dense"))
    bench.compare("W4", library | dense)


def rounding(host: Host) -> None:
    def ours(scheme: str) -> Commands:
        command = host.bench.convert("compressed-tensors", "--scheme", scheme, "--device")
        on_gpu = {"`--device cuda`": (*command, "cuda")}
        return {"`--device cpu`": (*command, "cpu")} | host.given("a GPU", host.has_gpu, on_gpu)

    rows = {scheme: ours(scheme) for scheme in SCHEMES}
    host.warm_up("dense", {scheme + name: row[name] for scheme, row in rows.items() for name in row})
    for scheme, theirs in SCHEMES.items():
        host.bench.compare(f"bfloat16 to `{scheme}`", host.peer(theirs) | rows[scheme])
    unchecked = (*rows["w4a16-g128"]["`--device cpu`"], "--no-verify", "--workers")
    host.bench.compare(
        "bfloat16 to `w4a16-g128`, `--no-verify`",
        {f"`--device cpu --workers {count}`": (*unchecked, count) for count in (1, 4, 16)},
    )


def checks(host: Host) -> None:
    bench, source = host.bench, host.generate("w4")
    converted = bench.folder / "converted"
    bench.run(bench.convert("humming", "--no-verify"))
    bench.output.rename(converted)
    cold = (*BASELINE, "with-empty-caches", bench.output)
    triton = (*OURS, "verify", source, "--checks", "forward", "--backend", "triton")
    humming = (*OURS, "verify", converted, "--against", source, "--backend", "humming")
    commands = host.given(
        "a GPU", host.has_gpu, {"`verify --checks forward`, through Triton, empty caches": (*cold, *triton)}
    ) | host.given(
        "a GPU and Humming",
        host.has_gpu and bool(find_spec("humming")),
        {
            "`verify --report`, through Humming, empty caches": (
                *cold,
                *humming,
                "--report",
                bench.output / "r.json",
            )
        },
    )
    bench.compare(
        "W4 and its Humming form", {"SHA-256 of both": (*BASELINE, "sha256", source, converted)} | commands
    )
    shutil.rmtree(converted)


SECTIONS = {section.__name__: section for section in (conversions, rounding, checks)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--folder", default="/dev/shm", help="a tmpfs with 0.8 GB free for each layer")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-path", help="a folder that holds llm-compressor, which pins other versions")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if Host.has_gpu:
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    print(f"{os.cpu_count()} cores\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), 0, arguments.repeats, patience=4, in_memory=True)
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](Host(bench, arguments.layers, arguments.peer_path))


if __name__ == "__main__":
    main()
