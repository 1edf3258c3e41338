"""Starts the programs that put folders through a real loader, each in the loaders' own environment."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# `make conformance` sets these up. SGLang and the newer Humming lie apart, so that vLLM keeps its own pins.
PYTHON = Path(os.environ.get("WEIGHBRIDGE_VLLM_PYTHON", ROOT / ".venv-loaders/bin/python"))
LIBRARIES = Path(os.environ.get("WEIGHBRIDGE_LOADER_LIBRARIES", ROOT / ".venv-loaders/libraries"))
_PROGRAMS = {"vllm": "vllm_load", "sglang": "sglang_dispatch", "humming": "humming_load"}
_SECONDS = 1500


def ask(runtime, folders, *options):
    """The loader's answer for each folder, in their order."""
    names = [str(folder) for folder in folders]
    done = _run(runtime, _PROGRAMS[runtime], options, "".join(f"{name}\n" for name in names))
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [answer["folder"] for answer in answers] == names, done.stderr[-4000:]
    return answers


def models_of(runtime):
    done = _run(runtime, "server_models", [runtime])
    assert done.stdout, done.stderr[-4000:]
    return json.loads(done.stdout)


def _run(runtime, program, options, lines=""):
    paths = [ROOT] if runtime == "vllm" else [ROOT, LIBRARIES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    environment.pop("TRITON_INTERPRET", None)
    command = [PYTHON, "-m", f"tests.conformance.{program}", *options]
    return subprocess.run(
        command, input=lines, capture_output=True, text=True, env=environment, timeout=_SECONDS
    )
