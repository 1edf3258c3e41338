"""GGUF files that we write, in real llama.cpp: its logits, its token ids, and what it refuses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import weighbridge
from scripts.tiny_models import tiny_model
from tests.conformance.llama_cpp import PROGRAMS, results, run, token_ids
from tests.support.gguf_files import edited_gguf
from tests.support.gguf_tokenizers import save_tokenizer
from tests.support.llama_cpp_faults import FAULTS, with_fault
from weighbridge.runtimes.llama_cpp import engine
from weighbridge.verifiers.tokenizers.probes import LATIN

pytestmark = [pytest.mark.conformance, pytest.mark.skipif(not PROGRAMS, reason="llama.cpp is not installed")]

TEXT = "".join(LATIN[n] for n in (0, 2, 3, 4, 6))
CHAT = "<s>Hi</s> a<|end|>\n<think>b"
SMALL = {"num_hidden_layers": 2, "max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LONG = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + n / 8 for n in range(16)],
    "long_factor": [4.0] * 16,
}
WINDOWED = {"query_pre_attn_scalar": 32, "sliding_window": 16}
# The model type, its kind of tokenizer, and its settings.
MODELS = {
    "llama3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3}),
    "smollm2": ("llama", "smollm", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": None, "head_dim": 64}),
    "mixtral": ("mixtral", "mistral", {}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("qwen2_moe", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"norm_topk_prob": True}),
    "gemma2": ("gemma2", "gemma", WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", "gemma", WINDOWED | {"num_hidden_layers": 6}),
    "phi3": ("phi3", "phi3", {}),
    "phi3-long": (
        "phi3",
        "llama2",
        {"rope_parameters": LONG, "max_position_embeddings": 8192, "original_max_position_embeddings": 2048},
    ),
    "gpt_oss": ("gpt_oss", "gpt-4o", {"sliding_window": 16, "rope_parameters": YARN | {"truncate": True}}),
}


def save(name, folder):
    """With norms that differ, and attention that is sharp enough for positions to matter."""
    model_type, kind, settings = MODELS[name]
    model = tiny_model(model_type, **SMALL | {"layer_types": None} | settings, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        if "norm" in key or "sinks" in key:
            parameter.add_(0.2 * torch.randn_like(parameter))
        elif any(part in key for part in ("q_proj", "k_proj", "qkv_proj")):
            parameter.mul_(3)
    model.save_pretrained(folder)
    return model, save_tokenizer(folder, kind)


def to_gguf(source, path, **options):
    report = weighbridge.convert(source, path, "gguf", **options)
    assert report.passed, report.findings
    return path


def serve(path, against=None):
    options = {"runtime": "llama.cpp", "runtime_path": PROGRAMS, "max_tokens": 256}
    return weighbridge.verify(path, against=against, checks=["serve"], **options)


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save("llama3", folder / "source")
    return folder / "source", to_gguf(folder / "source", folder / "model.gguf", scheme="w4a16-g32")


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_ids_and_logits_of_transformers(tmp_path, name):
    model, tokenizer = save(name, tmp_path / "source")
    file = to_gguf(tmp_path / "source", tmp_path / "model.gguf")
    if MODELS[name][1] != "mistral":  # GGUF cannot hold how its tokenizer goes on after a special token
        assert token_ids(file, CHAT) == tokenizer(CHAT)["input_ids"]
    exactly = "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    tokens, found = results(file, TEXT, *exactly)
    assert tokens == tokenizer(TEXT)["input_ids"]
    wanted = model(torch.tensor([tokens])).logits[0].numpy()
    # llama.cpp looks GELU up in a table of 16-bit floats.
    assert np.abs(found - wanted).max() < (5e-3 if "gemma" in name else 2e-4) * wanted.std()


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama3", "w4a16-g64-asym"),
        ("smollm2", "w8a16-g32"),
        ("mixtral", "w4a16-g32"),
        ("qwen3", "nvfp4a16"),
        ("qwen3_moe", "nvfp4a16"),
        ("gemma3", "w4a16-g128"),
        ("phi3", "w4a16-g32"),
        ("gpt_oss", "mxfp4a16"),
    ],
)
def test_quantized_files_pass_the_serve_check(tmp_path, name, scheme):
    save(name, tmp_path / "source")
    report = serve(to_gguf(tmp_path / "source", tmp_path / "model.gguf", scheme=scheme), tmp_path / "source")
    figures = report.check("serve").figures
    print(name, scheme, report.check("serve").engine.kernels, f"{figures['distance'] / figures['noise']:.2f}")
    assert report.passed, report.findings
    assert figures["token_ids"] > 1000 and figures["signal"] > figures["limit"]


def test_the_serve_check_fails_a_wrong_splitting_rule(tmp_path, llama):
    source, file = llama
    wrong = edited_gguf(file, tmp_path / "wrong.gguf", keys={"tokenizer.ggml.pre": "qwen2"})
    assert errors(serve(wrong, source)) == ["tokenizer-differs"]


def test_the_serve_check_fails_when_llama_cpp_runs_other_weights(tmp_path, llama, monkeypatch):
    other = edited_gguf(llama[1], tmp_path / "other.gguf", {"rope_freqs.weight": np.ones_like})
    score = engine.score

    def score_other(request):
        source = request.stored.source
        source = replace(source, origin=replace(source.origin, weight_files=(other,)))
        return score(replace(request, stored=replace(request.stored, source=source)))

    monkeypatch.setattr(engine, "score", score_other)
    assert errors(serve(llama[1])) == ["serve-disagrees"]


@pytest.mark.parametrize("fault", FAULTS)
def test_llama_cpp_fails_on_what_the_rules_reject(tmp_path, llama, fault):
    with pytest.raises(RuntimeError):
        results(with_fault(llama[1], tmp_path / "wrong.gguf", fault), "Hello")


@pytest.mark.network
def test_smollm2_keeps_every_code_and_knows_paris(tmp_path):
    original = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    weighbridge.convert(original, tmp_path / "w4", "compressed-tensors", scheme="w4a16-g64")
    file = to_gguf(tmp_path / "w4", tmp_path / "model.gguf", exact=True)
    question = "-p", "What is the capital of France?", "--single-turn", "--jinja"
    done = run("llama-completion", "-m", file, *question, "-n", 16, "--temp", 0, "-t", 1, "-c", 256)
    assert "Paris" in done.stdout, done.stderr[-1000:]
