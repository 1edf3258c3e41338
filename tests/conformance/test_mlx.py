"""What we write and read, in real mlx-lm against transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import weighbridge
from scripts.tiny_models import auto_class, save_tiny_model, tiny_config
from tests.conformance.loaders import ROOT
from tests.support.checkpoints import codes_of
from tests.support.mlx_folders import edit_config, edit_tensors
from weighbridge.families.mlx import mlx_entries

PYTHON = Path(os.environ.get("WEIGHBRIDGE_MLX_PYTHON", ROOT / ".venv-loaders/mlx/bin/python"))
pytestmark = [
    pytest.mark.conformance,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs mlx-lm, which `make conformance` installs"),
]

TOKENS = np.random.default_rng(0).integers(16, 256, 20).tolist()
# Relative to the logits' spread. Float32 leaves 5e-6, and a wrong base of RoPE more than 1e-3.
TOLERANCE = 5e-5
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = np.linspace(1, 4, 16).tolist()
LONG = PLAIN | {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS}
GEMMA3 = WINDOWS | {
    # mlx-lm scales the embeddings by this size's root in bfloat16, even in float32. This root is exact there.
    "hidden_size": 256,
    "rope_parameters": {"full_attention": LINEAR, "sliding_attention": PLAIN | {"rope_theta": 50.0}},
}
PARTIAL = HYBRID | {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}}
# Settings that are not mlx-lm's defaults, as transformers 5 saves them, and the scheme that is tried.
CASES = {
    "llama": ({"rope_parameters": LLAMA3, "attention_bias": True}, "w4a16-g64"),
    "mistral": ({"rope_parameters": LINEAR}, "w3a16-g32-asym"),
    "mixtral": ({"rope_parameters": PLAIN}, "w5a16-g128"),
    "qwen2": ({"rope_parameters": YARN, "tie_word_embeddings": True}, "w6a16-g64-asym"),
    "qwen2_moe": ({"rope_parameters": PLAIN}, "w8a16-g32"),
    "qwen3": ({"rope_parameters": YARN}, "mxfp8"),
    "qwen3_moe": ({"rope_parameters": PLAIN}, "w2a16-g32-asym"),
    "qwen3_next": (PARTIAL, "w4a16-g32"),
    "qwen3_5": (PARTIAL, "w4a16-g64-asym"),
    "qwen3_5_moe": (PARTIAL, "w4a16-g64"),
    "gemma2": ({"rope_parameters": PLAIN, "layer_types": WINDOWS["layer_types"]}, "w4a16-g128-asym"),
    "gemma3_text": (GEMMA3, "nvfp4"),
    "gemma3": (GEMMA3, "w8a16-g64-asym"),
    "phi3": ({"rope_parameters": LONG, "original_max_position_embeddings": 32}, "w4a16-g64"),
    "gpt_oss": (WINDOWS | {"rope_parameters": YARN}, "mxfp4"),
}


@pytest.fixture(scope="module")
def mlx_logits():
    """mlx-lm's logits for a folder, or its error. One process serves all tests."""
    command = [PYTHON, Path(__file__).with_name("mlx_load.py")]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
    ) as worker:

        def ask(folder, **task):
            print(json.dumps({"folder": str(folder), "tokens": TOKENS} | task), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline()) or np.load(folder.with_suffix(".npy"))

        yield ask


def tiny(model_type, folder, **changes):
    """With norms that are not all alike, and that lose nothing when 1 is added in bfloat16."""
    settings = SMALL | CASES[model_type][0] | changes
    default = transformers.AutoConfig.for_model(model_type)
    if hasattr(default, "layer_types"):
        settings = {"layer_types": ["full_attention"] * 2} | settings
    if hasattr(default, "text_config"):
        small = tiny_config(model_type)
        settings = {"text_config": small.text_config.to_dict() | settings}
    save_tiny_model(model_type, folder, **json.loads(json.dumps(settings)))
    generator = torch.Generator().manual_seed(0)

    def vary(tensors):
        for name, tensor in tensors.items():
            if name.endswith("norm.weight"):
                tensor += torch.randint(-32, 32, tensor.shape, generator=generator) / 128

    edit_tensors(folder, vary, "pt")
    return folder


def transformers_logits(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    model = auto_class(model_type).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def distance(found, wanted):
    assert not isinstance(found, str), found
    return float(np.abs(found - wanted).max() / wanted.std())


def as_dense(folder):
    dense = folder.with_name(f"{folder.name}-dense")
    assert weighbridge.convert(folder, dense, "dense", dtype="float32").passed
    return dense


def test_every_entry_has_a_case():
    assert CASES.keys() == mlx_entries().keys()


@pytest.mark.parametrize("model_type", CASES)
def test_a_written_model_gives_the_logits_of_transformers(model_type, mlx_logits, tmp_path):
    source, plain, quantized = (
        tiny(model_type, tmp_path / "source"),
        tmp_path / "plain",
        tmp_path / "quantized",
    )
    report = weighbridge.convert(source, plain, "mlx", runtime="mlx")
    assert (report.passed, report.fidelity) == (True, "exact"), report.findings
    assert distance(mlx_logits(plain), transformers_logits(source)) < TOLERANCE
    report = weighbridge.convert(source, quantized, "mlx", runtime="mlx", scheme=CASES[model_type][1])
    assert report.passed, report.findings
    assert distance(mlx_logits(quantized), transformers_logits(as_dense(quantized))) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "mode"),
    [
        ("qwen2", "affine"),
        ("mixtral", "mxfp4"),
        ("qwen3_next", "affine"),
        ("gemma2", "mxfp8"),
        ("phi3", "nvfp4"),
    ],
)
def test_a_folder_of_its_own_converter_is_read_as_it_runs(model_type, mode, mlx_logits, tmp_path):
    source, spelled, theirs = tiny(model_type, tmp_path / "source"), tmp_path / "spelled", tmp_path / "theirs"
    weighbridge.convert(source, spelled, "mlx")
    shutil.copyfile(spelled / "config.json", source / "config.json")
    found = mlx_logits(theirs, convert=str(source), options={"quantize": True, "q_mode": mode})
    assert distance(found, transformers_logits(as_dense(theirs))) < TOLERANCE
    report = weighbridge.verify(theirs, source, checks="weights")
    assert report.passed, report.findings


@pytest.mark.parametrize(
    ("model_type", "key"),
    [
        ("llama", "rope_theta"),
        ("llama", "rope_scaling"),
        ("qwen3_moe", "num_experts"),
        ("gemma3_text", "sliding_window_pattern"),
        ("gemma3_text", "rope_local_base_freq"),
    ],
)
def test_a_key_that_the_audit_misses_is_one_that_the_loader_needs(model_type, key, mlx_logits, tmp_path):
    source, folder = tiny(model_type, tmp_path / "source"), tmp_path / "mlx"
    weighbridge.convert(source, folder, "mlx")
    edit_config(folder, lambda config: config.pop(key))
    report = weighbridge.audit(folder, runtime="mlx")
    assert key in {finding.tensor for finding in report.findings if finding.severity == "error"}
    found = mlx_logits(folder)
    assert isinstance(found, str) or distance(found, transformers_logits(source)) > 20 * TOLERANCE


def test_the_serve_check_passes_a_sound_folder_and_fails_another_rope(tmp_path):
    source, folder = tiny("llama", tmp_path / "source"), tmp_path / "mlx"
    weighbridge.convert(source, folder, "mlx", scheme="w4a16-g64-asym")
    options = {"checks": "serve", "runtime": "mlx", "runtime_path": PYTHON, "max_tokens": 64}
    report = weighbridge.verify(folder, **options)
    assert report.passed, report.findings
    assert report.check("serve").engine.kernels == ["QuantizedLinear/affine-4-g64"]
    edit_config(folder, lambda config: config.update(rope_traditional=True))
    assert "serve-disagrees" in codes_of(weighbridge.verify(folder, **options))
