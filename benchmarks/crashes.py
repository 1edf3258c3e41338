"""Kill conversions at random moments, and hold each resumed output against an unbroken run's.

python -m benchmarks.crashes [KILLS [SEED [ROUTE...]]]

KILLS counts for each route. A route is named as in `ROUTES`.
"""

import filecmp
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.inputs import generate

_DATA = Path(__file__).parents[1] / "tests" / "data"
# The source, as a kind of generated input or as a file of the tests; the output's suffix; the options.
ROUTES = {
    "to-humming": ("w2-in-w4", "", "--to=humming"),
    "to-fp8": ("dense", "", "--to=fp8 --scheme=fp8-block"),
    "to-mlx": ("w4", "", "--to=mlx"),
    "to-gguf": ("gguf-mlx/sources/llama", ".gguf", "--scheme=w4a16-g32"),
    "to-mxfp4": ("vendor/mxfp4-gpt-oss", "", "--to=mxfp4"),
    "from-fp8": ("fp8", "", "--to=compressed-tensors"),
    "from-mlx": ("gguf-mlx/mlx-qwen3moe-mixed", "", "--to=dense"),
    "from-gguf": ("gguf-mlx/llama-q4_0.gguf", "", "--to=dense"),
    "from-mxfp4": ("vendor/mxfp4-gpt-oss", "", "--to=dense"),
    "from-auto-round": ("vendor/auto-round-gptq-mixed", "", "--to=compressed-tensors"),
    "from-bitsandbytes": ("vendor/bnb-nf4-double-skip", "", "--to=dense"),
}


def same_output(first: Path, second: Path) -> bool:
    filecmp.clear_cache()
    if first.is_file():
        return filecmp.cmp(first, second, shallow=False)
    names = sorted(path.name for path in first.iterdir())
    matches, _, _ = filecmp.cmpfiles(first, second, names, shallow=False)
    return matches == sorted(path.name for path in second.iterdir()) == names


def campaign(folder: Path, route: str, kills: int, seed: int) -> Counter[str]:
    kind, suffix, options = ROUTES[route]
    source, shard_size = _DATA / kind, "4kB"
    if not source.exists():
        source, shard_size = folder / "source", "8MB"
        generate(kind, 0.2, source, 2)
    work, unbroken = folder / "work", folder / "unbroken"
    output, staging = work / f"output{suffix}", work / f".output{suffix}.partial"
    command = [sys.executable, "-m", "weighbridge", "convert", source, output, *options.split()]
    command.append(f"--max-shard-size={shard_size}")

    def start() -> subprocess.Popen[bytes]:
        """Returns once the run has begun to write: a kill before that has nothing to spoil."""
        shutil.rmtree(work, ignore_errors=True)
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while not staging.exists() and process.poll() is None:
            time.sleep(0.001)
        return process

    for _ in range(2):  # the first run may compile kernels
        process, began = start(), time.perf_counter()
        while not output.exists() and process.poll() is None:
            time.sleep(0.001)
        duration = time.perf_counter() - began
        if process.wait() != 0:
            raise SystemExit(f"{route}: the unbroken run failed")
    output.rename(unbroken)
    tally: Counter[str] = Counter()
    rng = random.Random(seed)
    while tally.total() < kills:
        process = start()
        time.sleep(rng.uniform(0, 1.1 * duration))
        process.kill()
        if process.wait() != 0:
            outcome = "killed after publishing"
            if not output.exists():
                resumed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                outcome = "went on from finished work" if "went on" in resumed.stdout else "began again"
            tally[outcome if same_output(output, unbroken) else "WRONG OUTPUT"] += 1
    return tally


def main(kills: str = "10", seed: str = "0", *routes: str) -> bool:
    total: Counter[str] = Counter()
    for route in routes or ROUTES:
        with tempfile.TemporaryDirectory() as temporary:
            tally = campaign(Path(temporary), route, int(kills), int(seed))
        print(route, dict(tally), flush=True)
        total += tally
    print("all", dict(total))
    return "WRONG OUTPUT" in total


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
