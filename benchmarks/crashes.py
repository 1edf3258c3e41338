"""Kill a conversion at random moments, and hold each resumed output against an unbroken run's.

python -m benchmarks.crashes [KILLS [SEED]]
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


def same_folders(first: Path, second: Path) -> bool:
    names = sorted(path.name for path in first.iterdir())
    filecmp.clear_cache()
    matches, _, _ = filecmp.cmpfiles(first, second, names, shallow=False)
    return matches == sorted(path.name for path in second.iterdir()) == names


def campaign(folder: Path, kills: int = 100, seed: int = 0) -> Counter[str]:
    source, unbroken, output = folder / "source", folder / "unbroken", folder / "output"
    generate("w2-in-w4", 0.2, source, 2)
    command = [
        sys.executable,
        "-m",
        "weighbridge",
        "convert",
        source,
        output,
        "--to=humming",
        "--max-shard-size=8MB",
    ]
    staging = folder / ".output.partial"

    def start() -> subprocess.Popen[bytes]:
        """Returns once the run has begun to write: a kill before that has nothing to spoil."""
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while not staging.exists() and process.poll() is None:
            time.sleep(0.001)
        return process

    for _ in range(2):  # the first run may compile kernels
        shutil.rmtree(output, ignore_errors=True)
        process, began = start(), time.perf_counter()
        process.wait()
        duration = time.perf_counter() - began
    output.rename(unbroken)
    tally: Counter[str] = Counter()
    rng = random.Random(seed)
    while tally.total() < kills:
        process = start()
        time.sleep(rng.uniform(0, duration))
        process.kill()
        if process.wait() != 0:
            outcome = "killed after publishing"
            if not output.exists():
                resumed = subprocess.run(command, capture_output=True, text=True, check=True)
                outcome = "went on from finished shards" if "went on" in resumed.stdout else "began again"
            tally[outcome if same_folders(output, unbroken) else "WRONG OUTPUT"] += 1
        shutil.rmtree(output)
        shutil.rmtree(staging, ignore_errors=True)
    return tally


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        result = campaign(Path(temporary), *map(int, sys.argv[1:]))
    print(dict(result))
    sys.exit("WRONG OUTPUT" in result)
