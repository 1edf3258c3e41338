"""Codes with zero points take one more bit in GGUF, and must be judged as they were before."""

import numpy as np
import pytest

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support.gguf_files import edited_gguf
from tests.support.gguf_tokenizers import save_tokenizer
from weighbridge.ir.reference import decode_reference
from weighbridge.verifiers.weights.narrowed import narrowed

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256}
    folder = save_tiny_model("llama", tmp_path_factory.mktemp("source"), **sizes)
    save_tokenizer(folder, "qwen2")
    return folder


def converted(source, folder, scheme):
    assert weighbridge.convert(source, folder / "packed", "compressed-tensors", scheme=scheme).passed
    assert weighbridge.convert(folder / "packed", folder / "model.gguf").passed
    return folder / "model.gguf"


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 32), (3, 128), (2, 64)])
def test_clipped_weights_are_no_fault(source, tmp_path, bits, group):
    file = converted(source, tmp_path, f"w{bits}a16-g{group}-asym")
    report = weighbridge.verify(file, source, checks="weights")
    assert report.passed, report.findings
    stored = weighbridge.open(file).weights[UP]
    layers = {each.module: each.figures.get("chosen_bits") for each in report.check("weights").layers}
    assert layers[UP] == bits
    chosen = narrowed(stored)
    assert (chosen.scheme.element.bits, chosen.scheme.cell_columns) == (bits, group)
    np.testing.assert_array_equal(decode_reference(chosen), decode_reference(stored))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w3a16-g64", "w8a16-g32"])
def test_symmetric_codes_stay_as_they_are(source, tmp_path, scheme):
    stored = weighbridge.open(converted(source, tmp_path, scheme)).weights[UP]
    assert narrowed(stored) is stored


@pytest.mark.parametrize("factor", [0.9, 0.98, 1.02])
def test_wrong_scales_still_fail(source, tmp_path, factor):
    def rescale(rows):
        rows.reshape(-1, 22)[:, :2].view(np.float16)[...] *= factor
        return rows

    file = converted(source, tmp_path, "w4a16-g128-asym")
    wrong = edited_gguf(file, tmp_path / "wrong.gguf", {"blk.0.ffn_up.weight": rescale})
    report = weighbridge.verify(wrong, source, checks="weights")
    assert [each.tensor for each in report.findings if each.severity == "error"] == [UP]
