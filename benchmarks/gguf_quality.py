"""What each route to a 4-bit GGUF of SmolLM2 loses, as llama.cpp itself computes it.

    python -m benchmarks.gguf_quality [--w4 FOLDER] [--windows N]

llama.cpp comes from `make conformance` or the PATH. `--w4` names a calibrated W4 checkpoint to start from.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import weighbridge
from benchmarks.calibration import MODEL, write_texts
from tests.conformance.llama_cpp import PROGRAMS, results, run

CALIBRATION_TOKENS, WINDOW_TOKENS = 4096, 512


def convert(source: object, destination: Path, to: str, **options: object) -> Path:
    if not (report := weighbridge.convert(source, destination, to, **options)).passed:
        sys.exit("\n".join(map(str, report.findings)))
    return destination


def routes(original: str, w4: Path, calibration: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    def quantized(source: Path, recipe: str, *options: object) -> Path:
        run("llama-quantize", *options, source, folder / "quantized.gguf", recipe, 1).check_returncode()
        return folder / "quantized.gguf"

    kept = convert(w4, folder / "kept.gguf", "gguf")
    yield "W4 by GPTQ, codes kept", kept
    # llama-quantize copies a tensor that has the wanted type already.
    yield "the same, with the embedding in Q8_0", quantized(kept, "Q4_0", "--allow-requantize")
    decoded = convert(w4, folder / "decoded", "dense", dtype="float32")
    decoded = convert(decoded, folder / "decoded.gguf", "gguf")
    yield "W4 by GPTQ, dequantized, then llama-quantize Q4_0", quantized(decoded, "Q4_0")
    dense, matrix = convert(original, folder / "dense.gguf", "gguf"), folder / "importance.gguf"
    sizes = "-c", WINDOW_TOKENS, "-b", WINDOW_TOKENS, "--chunks", CALIBRATION_TOKENS // WINDOW_TOKENS
    run(
        "llama-imatrix", "-m", dense, "-f", calibration, "-o", matrix, "--no-ppl", "-t", 1, *sizes
    ).check_returncode()
    for recipe in ("Q4_0", "Q4_K_M"):
        yield f"the original, llama-quantize {recipe}", quantized(dense, recipe)
        yield "the same, with an importance matrix", quantized(dense, recipe, "--imatrix", matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--w4", type=Path)
    parser.add_argument("--windows", type=int, default=2)
    options = parser.parse_args()
    if PROGRAMS is None:
        sys.exit("llama.cpp was not found")
    original = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        calibration, held_out = write_texts(folder)
        quantizing = {
            "scheme": "w4a16-g64",
            "calibration": calibration,
            "calibration_tokens": CALIBRATION_TOKENS,
        }
        w4 = options.w4 or convert(original, folder / "w4", "compressed-tensors", **quantizing)
        ids = torch.tensor(tokenizer(held_out.read_text("utf-8"), verbose=False)["input_ids"])
        texts = [tokenizer.decode(window) for window in ids.split(WINDOW_TOKENS)[: options.windows]]
        # By llama.cpp's own ids, so that only the weights are measured.
        wanted: dict[tuple[int, ...], torch.Tensor] = {}
        print("| Route | MB | KL | Top-1 agreement |\n| --- | --- | --- | --- |")
        for name, file in routes(original, w4, calibration, folder):
            divergences, agreements = [], []
            for text in texts:
                tokens, logits = results(file, text, "-ub", 1024)
                if tuple(tokens) not in wanted:
                    wanted[tuple(tokens)] = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
                right, found = wanted[tuple(tokens)], torch.from_numpy(logits).log_softmax(-1)
                divergences.append((right.exp() * (right - found)).sum(-1))
                agreements.append(right.argmax(-1) == found.argmax(-1))
            kl, agreement = torch.cat(divergences), torch.cat(agreements).float().mean()
            error = kl.std() / len(kl) ** 0.5
            size = file.stat().st_size / 1e6
            print(f"| {name} | {size:.0f} | {kl.mean():.3f} ± {error:.3f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
