import os

import pytest
from huggingface_hub import constants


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


@pytest.fixture(autouse=True)
def _offline_unless_marked(request, monkeypatch):
    """A package names its base model, and a test that forgets to give one must not go looking for it."""
    if not request.node.get_closest_marker("network"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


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
