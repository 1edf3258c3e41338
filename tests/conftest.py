import os
import sys

import pytest
from huggingface_hub import constants

from weighbridge.ir.findings import Finding
from weighbridge.reports.codes import finding_codes


def _has_gpu():
    if not any(os.path.exists(f"/dev/nvidia{suffix}") for suffix in ("ctl", "0")):
        return False
    import torch

    return torch.cuda.is_available()


HAS_GPU = _has_gpu()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A test and its fixtures draw the same numbers in every run, whatever ran before them."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _offline_unless_marked(request, monkeypatch):
    """A package names its base model, and a test that forgets to give one must not go looking for it."""
    if not request.node.get_closest_marker("network"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _only_declared_findings(monkeypatch):
    """Catches the codes that reach a finding through a variable, which no search of the source sees."""
    undeclared, create = set(), Finding.__init__

    def watched(self, *arguments, **keywords):
        create(self, *arguments, **keywords)
        if self.code not in finding_codes() and sys._getframe(1).f_globals["__name__"].startswith(
            "weighbridge"
        ):
            undeclared.add(self.code)

    monkeypatch.setattr(Finding, "__init__", watched)
    yield
    assert not undeclared, "declare these in weighbridge/reports/codes"


@pytest.fixture
def gpu():
    """While it lasts, `--device cuda` works: on the GPU, or else under Triton's interpreter."""
    from tests.support.gpus import any_gpu
    from weighbridge.kernels.gpu.device import Gpu

    with any_gpu(), Gpu() as chosen:
        yield chosen


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and gives (exit code, stdout, stderr)."""
    from weighbridge.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return code, captured.out, captured.err

    return call


@pytest.fixture
def many_cores(monkeypatch):
    """Lets a test have more workers than this machine has cores."""
    monkeypatch.setattr("weighbridge.execution.runner.usable_cores", lambda: 64)
