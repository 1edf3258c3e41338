"""What llama-quantize makes of our dense file verifies against the original."""

import numpy as np
import pytest

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.conformance.llama_cpp import PROGRAMS, run
from tests.support.gguf_files import edited_gguf
from tests.support.gguf_tokenizers import save_tokenizer

pytestmark = [pytest.mark.conformance, pytest.mark.skipif(not PROGRAMS, reason="llama.cpp is not installed")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants") / "model"
    save_tokenizer(save_tiny_model("llama", folder, num_hidden_layers=1, hidden_size=256), "qwen2")
    assert weighbridge.convert(folder, folder.with_suffix(".gguf")).passed
    return folder


@pytest.mark.parametrize("recipe", ["Q2_K", "Q4_K_M", "IQ4_XS", "IQ3_S", "TQ2_0"])
def test_each_recipe_verifies_until_two_rows_are_swapped(original, recipe, tmp_path):
    assert (
        run("llama-quantize", original.with_suffix(".gguf"), tmp_path / "q.gguf", recipe, 1).returncode == 0
    )
    report = weighbridge.verify(tmp_path / "q.gguf", original, checks="audit,weights")
    assert report.passed, report.findings
    swap = {"blk.0.ffn_up.weight": lambda rows: rows[np.r_[1, 0, 2 : len(rows)]]}
    wrong = edited_gguf(tmp_path / "q.gguf", tmp_path / "wrong.gguf", swap)
    assert not weighbridge.verify(wrong, original, checks="weights").passed
