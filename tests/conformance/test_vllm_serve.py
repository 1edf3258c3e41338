"""The serve check through vLLM's real engine, on a GPU. `WEIGHBRIDGE_VLLM_PYTHON` has vLLM."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from scripts.tiny_models import VOCABULARY, save_tiny_model

pytestmark = pytest.mark.gpu

_WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "tie_word_embeddings": False}
_EXPERTS = _WIDE | {"moe_intermediate_size": 256}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 32}
MODELS = {
    "llama": _WIDE | {"head_dim": 64},
    "qwen3_moe": _EXPERTS | {"head_dim": 64, "norm_topk_prob": True, "num_experts": 4},
    "deepseek_v3": _EXPERTS
    | _LATENT
    | {
        "v_head_dim": 128,
        "head_dim": 64,
        "num_nextn_predict_layers": 0,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "qwen3_next": _EXPERTS
    | _LINEAR
    | {
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 256,
    },
}
CT = "compressed-tensors"
_USUAL = [
    ("humming", "w4a16-g64"),
    (CT, "w4a16-g64"),
    ("gptq", "w4a16-g64"),
    ("awq", "w4a16-g64-asym"),
    ("modelopt", "nvfp4a16"),
    (CT, "fp8-static"),
    ("modelopt", "fp8-static"),
    (CT, "fp8"),
    ("fp8", "fp8-block"),
]
SOUND = [
    *(("qwen3_next", *output) for output in _USUAL[:2]),
    *(("deepseek_v3", *output) for output in (*_USUAL[:2], _USUAL[4], (CT, "fp8-block"), _USUAL[-1])),
    *((model, *output) for model in ("llama", "qwen3_moe") for output in _USUAL),
]


@pytest.fixture
def serve(tmp_path):
    python = os.environ.get("WEIGHBRIDGE_VLLM_PYTHON") or pytest.skip("needs WEIGHBRIDGE_VLLM_PYTHON")
    wrapper, command = tmp_path / "python", shlex.join([python, "-m", "tests.conformance.vllm_engine"])
    root = shlex.quote(str(Path(__file__).parents[2]))
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={root}:$PYTHONPATH exec {command} "$@"\n')
    wrapper.chmod(0o755)

    def run(path):
        options = {"runtime": "vllm", "runtime_path": wrapper, "max_tokens": 512}
        return weighbridge.verify(path, checks="audit,serve", report=tmp_path / "report.json", **options)

    return run


def written(folder, model, to, scheme, **options):
    if scheme == "fp8-static":
        words = np.random.default_rng(0).integers(VOCABULARY, size=2048)
        (folder / "text").write_text(" ".join(f"t{word}" for word in words))
        options |= {"calibration": folder / "text", "method": "rtn"}
    source = save_tiny_model(model, folder / "dense", **MODELS[model])
    assert weighbridge.convert(source, folder / "out", to=to, scheme=scheme, **options).passed
    return folder / "out"


def with_kv_scales(path, scale):
    config, tensors = json.loads((path / "config.json").read_text()), load_file(path / "model.safetensors")
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    config["quantization_config"]["kv_cache_scheme"] = scheme
    for layer in range(config["num_hidden_layers"]):
        for name in ("k_scale", "v_scale"):
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor([scale], dtype=torch.bfloat16)
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def errors(report):
    return {finding.code: str(finding) for finding in report.findings if finding.severity == "error"}


def assert_served(report):
    check = report.check("serve")
    assert not errors(report) and check.status == "passed"
    assert check.engine.version and check.engine.kernels and check.device == torch.cuda.get_device_name()
    assert check.figures["signal"] > check.figures["limit"]


@pytest.mark.parametrize(("model", "to", "scheme"), SOUND)
def test_a_sound_checkpoint_passes(model, to, scheme, serve, tmp_path):
    assert_served(serve(written(tmp_path, model, to, scheme)))


@pytest.mark.parametrize("scheme", ["w4a16-g64", "nvfp4a16"])
def test_transforms_of_linears_are_applied(scheme, serve, tmp_path):
    assert_served(serve(written(tmp_path, "llama", CT, scheme, transform="hadamard")))


@pytest.mark.parametrize("to", [CT, "modelopt"])
def test_kv_scales_are_applied(to, serve, tmp_path):
    source = with_kv_scales(written(tmp_path, "llama", CT, "nvfp4a16"), 2**-6)
    assert weighbridge.convert(source, tmp_path / "scaled", to=to).passed
    report = serve(tmp_path / "scaled")
    assert_served(report)
    assert any("kv-cache-fp8" in kernel for kernel in report.check("serve").engine.kernels)


def test_kv_scales_that_clip_fail(serve, tmp_path):
    path = with_kv_scales(written(tmp_path, "llama", CT, "w4a16-g64"), 2**-12)
    assert "serve-disagrees" in errors(serve(path))


def without_stored_transforms(path):
    """A Hadamard matrix follows from its size, so a checkpoint need not hold it."""
    tensors = load_file(path / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith("_input.weight")}
    assert len(kept) < len(tensors)
    save_file(kept, path / "model.safetensors", {"format": "pt"})
    return path


@pytest.mark.parametrize(("model", "include"), [("qwen3_moe", "_proj"), ("llama", "lm_head")])
def test_an_ignored_transform_fails(model, include, serve, tmp_path):
    path = written(tmp_path, model, CT, "w4a16-g64", transform="hadamard", include=include)
    assert "serve-disagrees" in errors(serve(without_stored_transforms(path)))


def test_transformers_is_served_on_the_gpu_too(tmp_path):
    report = weighbridge.verify(
        written(tmp_path, "qwen3_moe", CT, "fp8"), checks="serve", runtime="transformers"
    )
    assert_served(report)


def test_activations_that_the_runtime_adds_fail(serve, tmp_path):
    assert "serve-disagrees" in errors(serve(written(tmp_path, "llama", CT, "mxfp4a16")))
