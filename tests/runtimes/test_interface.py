"""The registry, the GPUs, and what `audit` and `convert` make of a runtime's problems."""

import subprocess
import sys
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest

import weighbridge
from tests.support.fixtures import fixture
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import find_gpu
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.verdicts import Verdicts

W4 = "compressed-tensors/w4a16-asym-g32"
NEW_RUNTIME = """
from weighbridge.runtimes.problems import limit
from weighbridge.runtimes.runtime import Runtime, Support

def symmetric(use, deployment):
    if use.scheme.zero:
        yield limit("the toy has no zero points")

class Toy(Runtime):
    name, release, formats = "toy", "Toy 1", {"compressed-tensors": Support((symmetric,))}

    def serve_command(self, path, deployment):
        return ["toy", path]

RUNTIME = Toy()
"""


def test_a_new_runtime_is_one_module(tmp_path):
    package = copytree(
        Path(weighbridge.__file__).parent, tmp_path / "weighbridge", ignore=ignore_patterns("*.nb?")
    )
    (package / "runtimes" / "toy.py").write_text(NEW_RUNTIME)
    command = [sys.executable, "-m", "weighbridge", "audit", fixture(W4), "--runtime", "toy"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "no zero points [Toy 1]" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("given", "capability"),
    [("A100", 80), ("NVIDIA L40S", 89), ("rtx-4090", 89), ("sm_90a", 90), ("b200", 100)],
)
def test_gpus_go_by_model_or_capability(given, capability):
    assert find_gpu(given).capability == capability


@pytest.mark.parametrize("given", ["", "tpu", "sm_35", "sm_", "h1000"])
def test_an_unknown_gpu_is_refused(given):
    with pytest.raises(weighbridge.WeighbridgeError, match="--gpu"):
        find_gpu(given)


@pytest.mark.parametrize(
    ("effect", "loader", "unchosen", "another_chosen", "chosen", "converting"),
    [
        (Effect.UNSUPPORTED, "vllm", None, None, "error", "warning"),
        (Effect.UNSUPPORTED, "sglang", None, None, "error", None),
        (Effect.UNAPPLIED, "vllm", "warning", "warning", "error", "warning"),
        (Effect.REJECTED, "sglang", "warning", "warning", "error", "warning"),
        (Effect.MISREAD, "vllm", "error", "warning", "error", "warning"),
        (Effect.MISREAD, "sglang", "warning", "warning", "error", "warning"),
        (Effect.CAVEAT, "vllm", None, None, "warning", "warning"),
    ],
)
def test_the_effect_sets_the_severity(effect, loader, unchosen, another_chosen, chosen, converting):
    verdicts = Verdicts(
        "compressed-tensors", {loader: [Problem(effect, Finding("loader-limit", "warning", "m"))]}
    )
    asked = [*map(verdicts.audit_findings, (None, "humming", loader)), verdicts.conversion_findings(None)]
    assert [found[0].severity if found else None for found in asked] == [
        unchosen,
        another_chosen,
        chosen,
        converting,
    ]
    assert verdicts.loading == ([loader] if effect is Effect.CAVEAT else [])
