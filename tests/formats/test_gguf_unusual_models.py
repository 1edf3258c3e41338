"""Settings that few published models have. What llama.cpp does with each was seen in release b9222."""

import numpy as np
import pytest

import weighbridge
from scripts.tiny_models import tiny_model
from tests.support.gguf_files import edited_gguf
from tests.support.gguf_tokenizers import save_tokenizer
from weighbridge.families.gguf import GgufEntry
from weighbridge.storage.containers.gguf import read_gguf

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 16}


def saved(model_type, folder, **settings):
    settings = {"num_hidden_layers": 2, "layer_types": None} | settings
    tiny_model(model_type, **settings).save_pretrained(folder / "source")
    save_tokenizer(folder / "source", "qwen2")
    return folder / "source"


def converted(source):
    assert weighbridge.convert(source, source.with_suffix(".gguf")).passed
    return source.with_suffix(".gguf")


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("model_type", ["qwen2", "qwen2_moe", "phi3"])
def test_heads_that_llama_cpp_has_no_place_for_are_refused(model_type, tmp_path, monkeypatch):
    source = saved(model_type, tmp_path, head_dim=64)
    with pytest.raises(weighbridge.RefusedError, match="head_dim of 64"):
        converted(source)
    with monkeypatch.context() as careless:
        careless.setattr(GgufEntry, "loads_heads", lambda *_: True)
        file = converted(source)
    (finding,) = errors(weighbridge.audit(file, runtime="llama.cpp"))
    assert "head_dim" in finding.message


def test_a_tied_qwen2_moe_gets_the_head_that_llama_cpp_needs(tmp_path):
    source = saved("qwen2_moe", tmp_path, tie_word_embeddings=True)
    file = converted(source)
    tensors = read_gguf(file).tensors
    np.testing.assert_array_equal(tensors["output.weight"].read(), tensors["token_embd.weight"].read())
    assert weighbridge.verify(file, source).passed
    assert not weighbridge.audit(
        edited_gguf(file, tmp_path / "headless.gguf", {"output.weight": None})
    ).passed


@pytest.mark.parametrize(("kind", "words"), [(FULL, "none of its layers"), (SLIDING, "layers all have")])
def test_llama_cpp_needs_both_kinds_of_attention(kind, words, tmp_path):
    file = converted(saved("gemma2", tmp_path, layer_types=[kind] * 2, **GEMMA))
    (finding,) = errors(weighbridge.audit(file, runtime="llama.cpp"))
    assert words in finding.message


def test_a_window_flag_for_each_layer_does_not_hide_the_period_that_llama_cpp_uses(tmp_path):
    source = saved("gemma2", tmp_path, num_hidden_layers=3, layer_types=[SLIDING, SLIDING, FULL], **GEMMA)
    flags = {"gemma2.attention.sliding_window_pattern": np.array([True, True, False])}
    file = edited_gguf(converted(source), tmp_path / "flags.gguf", keys=flags)
    assert "layer_types" in [finding.tensor for finding in errors(weighbridge.verify(file, source))]


@pytest.mark.parametrize(
    ("key", "neutral", "other"),
    [
        ("attention.causal", np.True_, np.False_),
        ("rope.scaling.attn_factor", np.float32(1), np.float32(2)),
    ],
)
def test_a_key_that_makes_llama_cpp_compute_another_model_does_not_pass(key, neutral, other, tmp_path):
    source = saved("llama", tmp_path)
    file = converted(source)
    report = weighbridge.verify(
        edited_gguf(file, tmp_path / "a.gguf", keys={f"llama.{key}": neutral}), source
    )
    assert report.passed and "setting-unknown" not in [finding.code for finding in report.findings]
    with pytest.raises(weighbridge.UnsupportedError, match=key):
        weighbridge.verify(edited_gguf(file, tmp_path / "b.gguf", keys={f"llama.{key}": other}), source)
