"""`audit --runtime transformers` against a real load and forward pass: formats, schemes and configs."""

import pytest

from scripts.tiny_models import save_tiny_model
from tests.support.transformers_trials import (
    CT,
    SCHEMES,
    assert_agreement,
    config_edits,
    convert,
    edited_trial,
    real_run,
    trial,
)

pytestmark = pytest.mark.conformance

MODELS = {
    "dense": ("llama", {}),
    "experts": ("qwen3_moe", {"num_experts": 4}),
    "odd": ("llama", {"hidden_size": 192, "intermediate_size": 160}),
}
OPTIONS = [
    *({"dtype": dtype} for dtype in ("float16", "float32")),
    *({"include": part} for part in ("self_attn", "mlp", "_proj|lm_head", "_proj|embed_tokens")),
    {"exclude": "down_proj"},
    {"transform": "hadamard"},
]
# The last four are not for transformers, which runs them to garbage or raises.
FORMATS = [
    ("dense", None),
    *(("fp8", scheme) for scheme in ("fp8-block", "fp8-static")),
    ("humming", "w4a16-g32"),
    ("modelopt", "nvfp4a16"),
    ("modelopt", "fp8"),
    ("nvfp4", "nvfp4a16"),
]
# These groups do not divide the model's columns.
UNFIT = {("odd", scheme) for scheme in ("w8a16-g128", "w2a16-g64", "w5a16-g64-asym")}
CASES = [
    *((model, CT, scheme, {}) for model in MODELS for scheme in SCHEMES if (model, scheme) not in UNFIT),
    *((model, to, scheme, {}) for model in ("dense", "experts") for to, scheme in FORMATS),
    *(
        (model, CT, scheme, options)
        for model in ("dense", "experts")
        for scheme in ("w4a16-g32", "fp8", "nvfp4a16")
        for options in OPTIONS
    ),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: save_tiny_model(model_type, tmp_path_factory.mktemp(name), num_hidden_layers=1, **settings)
        for name, (model_type, settings) in MODELS.items()
    }


@pytest.mark.parametrize(("model", "to", "scheme", "options"), CASES, ids=str)
def test_the_audit_says_how_the_real_load_ends(models, tmp_path, model, to, scheme, options):
    assert convert(models[model], tmp_path / "out", to, scheme, **options)
    result = trial(tmp_path / "out")
    print(f"\n{model} {to} {scheme} {options}: {result.real or 'runs'}")
    assert_agreement(result)


@pytest.mark.parametrize(
    ("model", "scheme"),
    [("dense", "fp8"), ("dense", "w4a16-g32-asym"), ("dense", "nvfp4a16"), ("experts", "w4a16-g32")],
)
def test_no_edit_of_the_config_passes_that_breaks_the_load(models, tmp_path, model, scheme):
    path = tmp_path / "out"
    assert convert(models[model], path, CT, scheme)
    wanted, _ = real_run(path)
    for edit in config_edits(path):
        result = edited_trial(path, edit, wanted)
        print(f"\n{model} {scheme} {edit}: {result.real or 'runs'}; {'alarm' if result.audit else 'pass'}")
        # The loader goes by a group's format, and overlooks a type or a width that contradicts the tensors.
        assert_agreement(result, may_alarm=edit.path[-1] in ("type", "num_bits"))
