"""The tutorial's commands in a shell, on the real model. The Hub that takes the upload is a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support import range_hub
from tests.support.checkpoints import contents
from tests.test_docs import MODEL, ROOT, blocks

pytestmark = [pytest.mark.conformance, pytest.mark.network]
RELEASE = "your-org/SmolLM2-135M-W4"


def test_the_tutorial_ends_in_a_published_release(tmp_path, monkeypatch):
    work, published = tmp_path / "work", tmp_path / "published"
    work.mkdir()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(range_hub, "REPOSITORY", RELEASE)

    def shell(script):
        return subprocess.run(["bash", "-ec", script], cwd=work, capture_output=True, text=True, check=False)

    def run(scripts):
        for script in scripts:
            result = shell(script)
            assert result.returncode == 0, (script, result.stdout, result.stderr)

    *preparation, upload, check = blocks(ROOT / "docs" / "tutorial.md", "sh")
    run(preparation)
    with range_hub.serving(published, monkeypatch) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "not-a-token")
        for switch in ("XET", "TELEMETRY", "UPDATE_CHECK"):
            monkeypatch.setenv(f"HF_HUB_DISABLE_{switch}", "1")
        run([upload, check])
        assert contents(published) == contents(work / "release")
        assert "model.safetensors" not in hub.asked_for
        assert ModelCard.load(published / "README.md").data.base_model == MODEL
        with (published / "model.safetensors").open("ab") as weights:
            weights.write(b"\0")
        assert shell(check).returncode == 1
