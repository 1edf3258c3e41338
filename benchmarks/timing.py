"""Timing whole processes side by side. This imports nothing large: a child's peak memory starts at ours."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PYTHON = sys.executable
OURS = (PYTHON, "-m", "weighbridge")
BASELINE = (PYTHON, "-m", "benchmarks.baselines")
SHARDS = 8
HEADER = "| input | work | seconds | ratio | peak MiB |\n| --- | --- | --- | --- | --- |"


@dataclass
class Bench:
    folder: Path
    gigabytes: float
    repeats: int
    # A command that takes longer runs once, which shows its order of magnitude.
    patience: float = 45
    in_memory: bool = False

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def generate(self, kind: str, amount: float | None = None, shards: int = SHARDS) -> Path:
        path = self.folder / "input"
        shutil.rmtree(path, ignore_errors=True)
        arguments = map(str, (kind, amount or self.gigabytes, path, shards))
        subprocess.run([PYTHON, "-m", "benchmarks.inputs", *arguments], check=True)
        return path

    def convert(self, to: str, *options: str) -> tuple[object, ...]:
        return (*OURS, "convert", self.folder / "input", self.output, "--to", to, *options)

    def compare(self, title: str, commands: dict[str, tuple[object, ...]]) -> None:
        """The first command is the baseline. The commands take turns, so that drift hits them alike."""
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for repeat in range(self.repeats):
            for name, command in commands.items():
                if repeat == 0 or results[name][0][0] < self.patience:
                    results[name].append(self.run(command))
        baseline = statistics.median(seconds for seconds, _ in next(iter(results.values())))
        for name, runs in results.items():
            seconds, memory = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
            print(
                f"| {title} | {name} | {seconds:.2f} | {seconds / baseline:.2f} | {memory:,.0f} |", flush=True
            )
            title = ""

    def run(self, command: tuple[object, ...]) -> tuple[float, float]:
        shutil.rmtree(self.output, ignore_errors=True)
        for file in () if self.in_memory else (self.folder / "input").iterdir():
            subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
        os.sync()
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            os.sync()
            seconds = time.perf_counter() - start
            if status:
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read()[-2000:]}")
        return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def copy(self) -> dict[str, tuple[object, ...]]:
        return {"`cp -r`": ("cp", "-r", self.folder / "input", self.output)}

    def both_ways(self, to: str) -> dict[str, tuple[object, ...]]:
        return {f"to {to}": self.convert(to, "--no-verify"), f"to {to}, with read-back": self.convert(to)}

    def library(self, kind: str) -> dict[str, tuple[object, ...]]:
        command = (*BASELINE, "compressed-tensors", kind, self.folder / "input", self.output)
        return {"compressed-tensors' `convert_checkpoint`": command}
