"""Calibrated quantization: its quality and cost, beside llm-compressor's, and one large block on a GPU.

    python -m benchmarks.calibration [--peer-python PYTHON] [--tokens N] [--rows REGEX]
    python -m benchmarks.calibration --gpu

llm-compressor pins other library versions than Weighbridge, so it runs under an interpreter of its own.
"""

import argparse
import json
import os
import pydoc_data.topics
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from weighbridge.cli.tuning import tune_process
from weighbridge.ir.cores import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
W4 = ["--to", "compressed-tensors", "--scheme", "w4a16-g64"]
W4A4 = ["--to", "nvfp4", "--scheme", "nvfp4"]
# The flags of each row, and whether it calibrates.
ROWS = {
    "W4 g64, round to nearest": (W4, False),
    "W4 g64, GPTQ": (W4, True),
    "W4A4, identity, round to nearest": ([*W4A4, "--method", "rtn"], True),
    "W4A4, identity, GPTQ": (W4A4, True),
    "W4A4, hadamard, GPTQ": ([*W4A4, "--transform", "hadamard"], True),
    "W4A4, wush, round to nearest": ([*W4A4, "--transform", "wush", "--method", "rtn"], True),
    "W4A4, wush, GPTQ": ([*W4A4, "--transform", "wush"], True),
}
GPU, HIDDEN, INNER, BATCH_TOKENS = "cuda", 4096, 14336, 16384
GPU_ROWS = {
    "W4 g128, GPTQ": {"to": "compressed-tensors", "scheme": "w4a16-g128"},
    "W4 g128, round to nearest": {"to": "compressed-tensors", "scheme": "w4a16-g128", "method": "rtn"},
    "W4A4, wush, GPTQ": {"to": "nvfp4", "scheme": "nvfp4", "transform": "wush"},
}
PEER_ROW = "W4 g64, llm-compressor GPTQ"
# Its defaults, with the same windows of tokens, and in float32 as Weighbridge is on a CPU.
PEER_SCRIPT = """
import json, sys, torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, tokens, output = sys.argv[1:]
windows = json.load(open(tokens))
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
groups = {"all": {"targets": ["Linear"], "weights": weights}}
samples = [{"input_ids": torch.tensor(w), "attention_mask": torch.ones(len(w), dtype=int)} for w in windows]
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(source),
    dataset=torch.utils.data.DataLoader(samples),
    recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
)
model.save_pretrained(output, save_compressed=True)
"""
# A child's peak memory starts from its parent's, so a small process does the measuring.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def write_texts(folder: Path) -> tuple[Path, Path]:
    """Two halves of Python's manual with no paragraph in common: to calibrate on, and to measure on."""
    topics = pydoc_data.topics.topics
    paragraphs = list(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))
    passages = ["\n\n".join(paragraphs[start : start + 12]) for start in range(0, len(paragraphs), 12)]
    random.Random(0).shuffle(passages)
    paths = folder / "calibration.txt", folder / "held-out.txt"
    for half, path in enumerate(paths):
        path.write_text("\n\n".join(passages[half::2]), "utf-8")
    return paths


def measure(command: list[object]) -> list[float]:
    """Wall seconds, CPU seconds and peak MiB."""
    done = subprocess.run(
        [sys.executable, "-c", MEASURE_SCRIPT, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return [float(number) for number in done.stdout.split()]


def compare_methods(options: argparse.Namespace, folder: Path) -> None:
    import weighbridge
    from weighbridge.converters.quantizing.calibration.text import read_windows

    checkpoint = weighbridge.open(options.model)
    source, output = checkpoint.origin.root, folder / "output"
    text, held_out = write_texts(folder)
    calibration = ["--calibration", text, "--calibration-tokens", options.tokens]
    commands = {
        name: [
            sys.executable,
            "-m",
            "weighbridge",
            "convert",
            source,
            output,
            *flags,
            *calibration * calibrates,
        ]
        for name, (flags, calibrates) in ROWS.items()
    }
    if options.peer_python:
        tokens = folder / "tokens.json"
        tokens.write_text(
            json.dumps([window.tolist() for window in read_windows(text, checkpoint, options.tokens)])
        )
        commands[PEER_ROW] = [options.peer_python, "-c", PEER_SCRIPT, source, tokens, output]
    print("| method | KL | top-1 agreement | perplexity ratio | wall s | CPU s | peak MiB |")
    print("| --- " * 7 + "|")
    for name in sorted(filter(re.compile(options.rows).search, commands), key=lambda name: "W4A4" in name):
        wall, cpu, memory = measure(commands[name])
        report = weighbridge.verify(
            output, against=source, checks=["model"], text=held_out, max_tokens=options.held_out
        )
        figures = report.check("model").figures
        print(
            f"| {name} | {figures['kl']:.3f} ± {figures['kl_stderr']:.3f} | {figures['top1_agreement']:.1%} "
            f"| {figures['perplexity_ratio']:.3f} | {wall:.0f} | {cpu:.0f} | {memory:,.0f} |",
            flush=True,
        )
        shutil.rmtree(output)
    print(
        f"\n{options.tokens:,} tokens to calibrate on, {options.held_out:,} held out, {usable_cores()} cores"
    )


def time_hessians() -> None:
    import torch
    from triton.testing import do_bench

    from weighbridge.kernels.hessian import Hessian

    torch.manual_seed(0)
    print("| inputs | error against float64 | worst entry | Triton ms | torch float32 ms |")
    print("| --- " * 5 + "|")
    for width, dtype in (
        (HIDDEN, torch.bfloat16),
        (INNER, torch.bfloat16),
        (INNER, torch.float16),
        (HIDDEN, torch.float32),
    ):
        sizes = torch.randn(width, device=GPU).exp()
        inputs = (torch.randn(BATCH_TOKENS, width, device=GPU) * sizes + 0.5).to(dtype)
        hessian, total = Hessian(width, inputs.device), torch.zeros(width, width, device=GPU)
        hessian.add(inputs)
        exact = inputs.double().T @ inputs.double() / len(inputs)
        miss, roots = hessian.mean() - exact, exact.diagonal().sqrt()
        # Each entry is held against its own row and column, so that large inputs cannot hide small ones.
        error, worst = miss.norm() / exact.norm(), (miss / roots / roots[:, None]).abs().max()
        print(f"| {len(inputs)} x {width}, {dtype} | {error:.1e} | {worst:.1e} ", end="", flush=True)
        ours = do_bench(lambda h=hessian, x=inputs: h.add(x))
        plain = do_bench(lambda t=total, x=inputs: t.addmm_(x.float().T, x.float()))
        print(f"| {ours:.1f} | {plain:.1f} |", flush=True)
    print(f"\n{torch.cuda.get_device_name()} with {torch.get_num_threads()} CPU threads\n", flush=True)


def time_large_block(options: argparse.Namespace, folder: Path) -> None:
    """One block of Llama-8B's shapes, with random weights and random tokens. Times include compilation."""
    import torch
    import transformers

    import weighbridge

    # The first block has one distinct input for each token, and needs more than its width of them.
    vocabulary = 4 * HIDDEN
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=1,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device(GPU):
        model = transformers.LlamaForCausalLM(config)
    model.to("cpu", torch.bfloat16).save_pretrained(folder / "block")
    text = folder / "tokens.jsonl"
    text.write_text(json.dumps({"input_ids": torch.randint(vocabulary, (options.tokens,)).tolist()}))
    print("| method | block error | weight error | wall s | peak GPU MiB |")
    print("| --- " * 5 + "|", flush=True)
    for name in filter(re.compile(options.rows).search, GPU_ROWS):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        report = weighbridge.convert(
            folder / "block",
            folder / "output",
            calibration=text,
            calibration_tokens=options.tokens,
            overwrite=True,
            **GPU_ROWS[name],
        )
        wall, memory = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**20
        if not report.passed:
            sys.exit(str(report.findings))
        block, weights = (report.check(each).figures["relative_error"] for each in ("calibration", "weights"))
        print(f"| {name} | {block:.3f} | {weights:.3f} | {wall:.1f} | {memory:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, help="to calibrate on: 8,192, or 131,072 with --gpu")
    parser.add_argument("--held-out", type=int, default=4096, help="tokens to measure on")
    parser.add_argument("--rows", default="", help="a regular expression for the rows to run")
    parser.add_argument("--peer-python", help="an interpreter that has llm-compressor")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    tune_process()
    # torch and llm-compressor get every core, whatever the shell has set.
    os.environ["OMP_NUM_THREADS"] = str(usable_cores())
    options.tokens = options.tokens or (131_072 if options.gpu else 8192)
    with tempfile.TemporaryDirectory() as folder:
        if options.gpu:
            time_hessians()
            time_large_block(options, Path(folder))
        else:
            compare_methods(options, Path(folder))


if __name__ == "__main__":
    main()
