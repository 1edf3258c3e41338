"""AWQ and SmoothQuant raise no false alarm, and excuse no fault."""

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import DOWN, QKV, codes_of, dense_llama
from tests.support.comparing import compare, edited, quantized
from tests.support.fixtures import fixture

NORM = "model.layers.0.input_layernorm.weight"
OTHER_NORM = "model.layers.0.post_attention_layernorm.weight"
OUT, UP = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.up_proj"
FACTORS = np.exp(np.random.default_rng(1).normal(0, 0.7, 512))


def norm_into_qkv(arrays):
    arrays[NORM] /= FACTORS[:128]
    for module in QKV:
        arrays[f"{module}.weight"] *= FACTORS[:128]


def values_into_out(arrays):
    factors = FACTORS[128 : 128 + len(arrays[f"{QKV[2]}.bias"])]
    arrays[f"{QKV[2]}.weight"] /= factors[:, None]
    arrays[f"{QKV[2]}.bias"] /= factors
    arrays[f"{OUT}.weight"] *= factors.reshape(-1, 32).repeat(128 // len(factors), axis=0).ravel()


def up_into_down(arrays):
    arrays[f"{UP}.weight"] /= FACTORS[256:, None]
    arrays[f"{DOWN}.weight"] *= FACTORS[256:]


@pytest.fixture
def dense(tmp_path):
    return dense_llama(tmp_path / "dense", layers=1, bias=True)


def after(dense, *changes, **options):
    scaled = edited(dense, dense.with_name("scaled"), *changes)
    return compare(quantized(scaled, dense.with_name("w4")), dense, **options)


def with_status(report, status):
    return {layer.module for layer in report.check("weights").layers if layer.status == status}


@pytest.mark.parametrize(
    ("changes", "skipped"),
    [
        ([norm_into_qkv, values_into_out], {NORM, *QKV, f"{QKV[2]}.bias", OUT}),
        ([up_into_down], {UP, DOWN}),
    ],
)
def test_a_rescaled_model_is_sent_to_the_model_check(dense, changes, skipped):
    report = after(dense, *changes)
    assert report.passed and with_status(report, "skipped") == skipped
    assert [(f.code, f.fix) for f in report.findings] == [
        ("weights-rescaled", "Use --checks model for this checkpoint.")
    ]


def test_query_heads_may_share_rescaled_values(tmp_path, dense):
    def halve_heads(arrays):
        for name in (f"{module}.{part}" for module in QKV[1:] for part in ("weight", "bias")):
            arrays[name] = arrays[name][:64]

    config = dense / "config.json"
    config.write_text(config.read_text().replace('_heads": 2', '_heads": 4, "num_key_value_heads": 2'))
    report = after(edited(dense, tmp_path / "grouped", halve_heads), values_into_out)
    assert report.passed and OUT in with_status(report, "skipped")


def test_layers_of_a_rescaled_model_are_neither_failed_nor_passed(dense):
    with pytest.raises(weighbridge.WeighbridgeError, match="use --checks model"):
        after(dense, norm_into_qkv, layers="q_proj$")


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        (OTHER_NORM, np.linspace(0.5, 2, 128)),
        (OTHER_NORM, 1 + (np.arange(128) == 5) / 64),
        (QKV[0], 0),
        (QKV[0], 4),
        (QKV[0], FACTORS[:128, None]),
        (QKV[1], 1 / FACTORS[:128]),
        (DOWN, FACTORS[256:]),
        (f"{QKV[2]}.bias", FACTORS[128:256]),
    ],
)
def test_rescaling_excuses_no_fault(dense, name, factors):
    def spoil(arrays):
        arrays[name if name in arrays else f"{name}.weight"] *= factors

    assert with_status(after(dense, norm_into_qkv, values_into_out, spoil), "failed") == {name}


def test_a_real_awq_export_raises_no_false_alarm():
    report = compare(fixture("nvfp4/modelopt-nvfp4-awq"), fixture("nvfp4/base"))
    assert report.passed and "weights-rescaled" in codes_of(report, "warning")


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_norm_that_changed_alone_is_no_rescaling(tmp_path, factor):
    name = "model.layers.0.input_layernorm.weight"

    def spoil(arrays):
        arrays[name] *= factor * np.random.default_rng(0).normal(1, 0.03, arrays[name].shape)

    dense = dense_llama(tmp_path / "dense", layers=1)
    report = compare(quantized(edited(dense, tmp_path / "spoilt", spoil), tmp_path / "out"), dense)
    assert [(f.code, f.tensor) for f in report.findings] == [("weight-differs", name)]
