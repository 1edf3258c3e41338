"""Time and peak memory of conversions and checks, each beside its baseline.

    python -m benchmarks.speed [--gigabytes 4] [--repeats 3] [--folder DIR] [SECTION ...]

Every row is a fresh process, with its input in the page cache, timed until `sync` has returned.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.timing import BASELINE, HEADER, OURS, PYTHON, Bench


def copies(bench: Bench) -> None:
    bench.generate("w4", shards=1)
    bench.compare("W4, one shard", bench.copy() | bench.both_ways("humming"))
    bench.generate("w2-in-w4")
    bench.compare("2-bit codes in W4", bench.copy() | bench.both_ways("humming"))
    bench.generate("modelopt")
    bench.compare(
        "ModelOpt NVFP4", bench.copy() | bench.both_ways("compressed-tensors") | bench.library("modelopt")
    )


def repacking(bench: Bench) -> None:
    for title, kind in (("GPTQ", "gptq"), ("AWQ", "awq"), ("Padded 3-bit", "old-w3")):
        bench.generate(kind)
        library = bench.library(kind) if kind == "awq" else {}
        bench.compare(title, bench.copy() | bench.both_ways("compressed-tensors") | library)
    bench.generate("w4")
    bench.compare("W4", bench.copy() | bench.both_ways("gptq") | bench.both_ways("awq"))


def gguf(bench: Bench) -> None:
    source, model = bench.generate("w4"), bench.output / "model.gguf"
    command = (*OURS, "convert", source, model)
    commands = {"to `gguf`, `--no-verify`": (*command, "--no-verify"), "to `gguf`": command}
    bench.compare("W4", bench.copy() | commands)
    model = bench.folder / "vocabulary.gguf"
    subprocess.run([PYTHON, "-m", "benchmarks.gguf_input", source, model], check=True)
    commands = {"`python -c pass`": (PYTHON, "-c", "pass"), "`inspect`": (*OURS, "inspect", model)}
    bench.compare("GGUF, 128,000 tokens", commands)
    model.unlink()


def mlx(bench: Bench) -> None:
    bench.generate("w4")
    bench.compare("W4", bench.copy() | bench.both_ways("mlx"))


def dense(bench: Bench) -> None:
    size = sum(file.stat().st_size for file in bench.generate("w4").iterdir())
    plain = {"writing as many bytes": (*BASELINE, "write", int(size * 16 / 4.125), bench.output)}
    bench.compare("W4", plain | bench.both_ways("dense") | bench.library("dense"))


def fp8(bench: Bench) -> None:
    size = sum(file.stat().st_size for file in bench.generate("fp8").iterdir())
    bench.compare("Block FP8", bench.copy() | bench.both_ways("compressed-tensors") | bench.library("fp8"))
    plain = {"writing as many bytes": (*BASELINE, "write", 2 * size, bench.output)}
    bench.compare("Block FP8", plain | bench.both_ways("dense") | bench.library("fp8-dense"))


def rounding(bench: Bench) -> None:
    bench.generate("dense")
    schemes = ("w4a16-g128", "fp8", "nvfp4a16")
    unchecked = {
        f"`--scheme {s}`": bench.convert("compressed-tensors", "--scheme", s, "--no-verify") for s in schemes
    }
    checked = {
        f"`--scheme {s}`, with read-back": bench.convert("compressed-tensors", "--scheme", s) for s in schemes
    }
    bench.compare("bfloat16", bench.copy() | unchecked | checked)


def checks(bench: Bench) -> None:
    for title, kind in (("Humming against W4", "w4"), ("Humming against AWQ", "awq")):
        source, converted = bench.generate(kind), bench.folder / "converted"
        bench.run(bench.convert("humming", "--no-verify"))
        bench.output.rename(converted)
        commands = {
            "SHA-256 of both, on all cores": (*BASELINE, "sha256", source, converted),
            "`verify --checks weights`": (
                *OURS,
                "verify",
                converted,
                "--against",
                source,
                "--checks",
                "weights",
            ),
        }
        if kind == "w4":
            commands["`verify --checks forward`"] = (*OURS, "verify", converted, "--checks", "forward")
            commands["`audit`"] = (*OURS, "audit", converted)
        bench.compare(title, commands)
        shutil.rmtree(converted)


def scaling(bench: Bench) -> None:
    for gigabytes in (1, 10):
        bench.generate("w4", gigabytes)
        bench.compare(
            f"W4, {gigabytes} GB", bench.copy() | {"to humming, with read-back": bench.convert("humming")}
        )
    for count in (20_000, 200_000):
        bench.generate("experts", count)
        bench.compare(f"{count:,} tensors", bench.both_ways("humming"))
        print(f"| | its config.json has {(bench.output / 'config.json').stat().st_size:,} bytes | | | |")


def start_up(bench: Bench) -> None:
    source = bench.generate("w4")
    commands = {"`python -c pass`": (PYTHON, "-c", "pass"), "`--help`": (*OURS, "--help")}
    bench.compare("Start-up", commands | {"`inspect`": (*OURS, "inspect", source)})


SECTIONS = {
    section.__name__: section
    for section in (copies, repacking, gguf, mlx, dense, fp8, rounding, checks, scaling, start_up)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} or kernels")
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--folder", help="where to work; it needs six times --gigabytes, and 22 GB for scaling"
    )
    arguments = parser.parse_args()
    wanted = arguments.sections or [*SECTIONS, "kernels"]
    if unknown := set(wanted) - {*SECTIONS, "kernels"}:
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in filter(SECTIONS.__contains__, wanted):
            SECTIONS[name](Bench(Path(folder), arguments.gigabytes, arguments.repeats))
    if "kernels" in wanted:
        print(flush=True)
        subprocess.run([PYTHON, "-m", "benchmarks.decoding"], check=True)


if __name__ == "__main__":
    main()
