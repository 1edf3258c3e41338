"""The figures behind the limits of `gate --policy quantized`, and behind the warning `quality-doubtful`.

    python -m benchmarks.release_limits OUT DENSE CANDIDATE...

A candidate is a checkpoint that was quantized from DENSE, or a scheme to round DENSE to. After a scheme,
"+gptq" calibrates on Python's manual. Each report is kept in OUT, and is not made again. The output is a
Markdown table.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import weighbridge
from benchmarks.calibration import write_texts

CALIBRATION_TOKENS = 4096


def measure(dense: str, candidate: str, saved: Path, tokens: int | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(candidate)
        if not checkpoint.exists():
            checkpoint = Path(scratch) / "model"
            scheme, options = candidate.removesuffix("+gptq"), {}
            if scheme != candidate:
                text = write_texts(Path(scratch))[0]
                options = {"calibration": text, "calibration_tokens": CALIBRATION_TOKENS}
            weighbridge.convert(
                dense, checkpoint, "compressed-tensors", scheme=scheme, verify=False, **options
            )
        weighbridge.verify(checkpoint, dense, checks="audit,weights,model", max_tokens=tokens, report=saved)


def row(name: str, report: weighbridge.Report) -> str:
    figures = report.check("model").figures
    layers = report.check("weights").layers
    errors = [layer.figures["relative_error"] for layer in layers if layer.fidelity == "lossy"]
    return (
        f"| `{name}` | {statistics.median(errors):.3f} | {figures['kl']:.3g} ± {figures['kl_stderr']:.2g} "
        f"| {figures['top1_agreement']:.0%} | {figures['perplexity_ratio']:.3g} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("dense", help="A folder or a Hub id.")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--tokens", type=int, help="Default: the whole built-in text.")
    arguments = parser.parse_args()
    print("| Scheme | Median relative error of a layer | KL | Top-1 agreement | Perplexity ratio |")
    print("| --- | --- | --- | --- | --- |")
    for candidate in arguments.candidates:
        saved = arguments.out / f"{Path(candidate).name}.json"
        if not saved.exists():
            measure(arguments.dense, candidate, saved, arguments.tokens)
        print(row(saved.stem, weighbridge.read_report(saved)), flush=True)


if __name__ == "__main__":
    main()
