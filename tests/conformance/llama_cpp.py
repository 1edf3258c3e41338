"""Finds llama.cpp's programs, and reads what they give. This shares no code with the serve check."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf

# `make conformance` installs it here.
_INSTALLED = Path(__file__).parents[2] / "build/llama-cpp/bin"
_SEARCHED = os.pathsep.join([str(_INSTALLED), *os.get_exec_path()])
_FOUND = shutil.which("llama-results", path=_SEARCHED)
PROGRAMS = Path(_FOUND).parent if _FOUND else None


def run(program, *arguments):
    command = [PROGRAMS / program, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, timeout=900
    )


def results(model, text, *options):
    """llama.cpp's own ids for a text, and its logits for each."""
    output = Path(model).with_suffix(".results")
    done = run(
        "llama-results",
        "-m",
        model,
        "-p",
        text,
        "--no-escape",
        "--output",
        output,
        "-t",
        1,
        "-c",
        1024,
        "-fit",
        "off",
        *options,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    tensors = {tensor.name: tensor.data.copy() for tensor in gguf.GGUFReader(output).tensors}
    output.unlink()
    return tensors["tokens"].tolist(), tensors["logits"].reshape(len(tensors["tokens"]), -1)


def token_ids(model, text):
    """Unlike `results`, this finds special tokens in the text."""
    done = run("llama-tokenize", "-m", model, "-p", text, "--no-escape", "--ids", "--log-disable")
    return json.loads(done.stdout)
