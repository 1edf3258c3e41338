"""AWQ and SmoothQuant raise no false alarm, and excuse no fault."""

import numpy as np
import pytest
import torch

import weighbridge
from scripts.tiny_models import tiny_model
from tests.support.checkpoints import DOWN, QKV, codes_of, dense_llama, save_tensors
from tests.support.comparing import compare, edited, quantized
from tests.support.fixtures import fixture
from weighbridge.ir.tensor import InMemory
from weighbridge.verifiers.weights.rescaled import RESCALED

NORM = "model.layers.0.input_layernorm.weight"
OTHER_NORM = "model.layers.0.post_attention_layernorm.weight"
OUT, UP = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.up_proj"
GATE = "model.layers.0.mlp.gate_proj"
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


def rescaled(report):
    return {layer.module for layer in report.check("weights").layers if layer.note == RESCALED}


def with_status(report, status):
    return {layer.module for layer in report.check("weights").layers if layer.status == status}


@pytest.mark.parametrize(
    ("changes", "undone"),
    [
        ([norm_into_qkv, values_into_out], {NORM, *QKV, f"{QKV[2]}.bias", OUT}),
        ([up_into_down], {UP, DOWN}),
    ],
)
def test_a_rescaled_model_is_judged_with_its_factors_undone(dense, changes, undone):
    report = after(dense, *changes)
    assert report.passed and rescaled(report) == undone and not with_status(report, "skipped")
    assert [f.code for f in report.findings] == ["weights-rescaled"]


def test_a_sound_smoothed_release_passes_the_gate(tmp_path, dense):
    release = quantized(edited(dense, tmp_path / "scaled", norm_into_qkv), tmp_path / "w4")
    weighbridge.verify(release, dense, checks="audit,weights", report=tmp_path / "report.json")
    (tmp_path / "policy.toml").write_text('min_fidelity = "lossy"')
    gate = weighbridge.gate(tmp_path / "report.json", checkpoint=release, policy=tmp_path / "policy.toml")
    assert gate.passed


def test_one_wrong_cell_of_a_rescaled_layer_is_named(dense):
    def spoil(arrays):
        arrays[f"{QKV[0]}.weight"][9, 64:] *= 1.5

    (error,) = (f for f in after(dense, norm_into_qkv, spoil).findings if f.severity == "error")
    assert error.tensor == QKV[0] and "row 9, columns 64 to 127" in error.found


def test_factors_do_not_pass_through_a_gate(dense):
    def gate_into_down(arrays):
        arrays[f"{GATE}.weight"] /= FACTORS[256:, None]
        arrays[f"{DOWN}.weight"] *= FACTORS[256:]

    assert with_status(after(dense, gate_into_down), "failed") == {GATE, DOWN}


@pytest.mark.parametrize(("model_type", "own"), [("llama", 0), ("gemma", 1)])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_norm_is_rescaled_as_its_family_uses_it(dense, model_type, own, offset):
    def smooth(arrays):
        weight = arrays[NORM].copy()
        norm_into_qkv(arrays)
        arrays[NORM] = (weight + offset) / FACTORS[:128] - offset

    config = dense / "config.json"
    config.write_text(config.read_text().replace('"llama"', f'"{model_type}"'))
    errors = [(f.code, f.tensor) for f in after(dense, smooth).findings if f.severity == "error"]
    assert errors == ([] if offset == own else [("norm-rescaled-wrongly", NORM)])


@pytest.mark.parametrize("forgotten", [None, "gate", "experts.1.up_proj"])
def test_the_norm_of_a_mixture_feeds_the_router_and_every_expert(tmp_path, forgotten):
    rng, mixture = np.random.default_rng(0), "model.layers.0.mlp"
    readers = {"gate": 2} | {f"experts.{n}.{leaf}": 64 for n in (0, 1) for leaf in ("gate_proj", "up_proj")}
    tensors = {f"{mixture}.{name}.weight": rng.normal(0, 0.05, (rows, 128)) for name, rows in readers.items()}
    tensors[OTHER_NORM] = np.ones(128)
    tensors = {name: InMemory("BF16", values) for name, values in tensors.items()}

    def smooth(arrays):
        arrays[OTHER_NORM] /= FACTORS[:128]
        for name in readers.keys() - {forgotten}:
            arrays[f"{mixture}.{name}.weight"] *= FACTORS[:128]

    report = after(save_tensors(tmp_path / "dense", tensors, {}), smooth)
    assert with_status(report, "failed") == ({f"{mixture}.{forgotten}"} if forgotten else set())


def test_query_heads_may_share_rescaled_values(tmp_path, dense):
    def halve_heads(arrays):
        for name in (f"{module}.{part}" for module in QKV[1:] for part in ("weight", "bias")):
            arrays[name] = arrays[name][:64]

    config = dense / "config.json"
    config.write_text(config.read_text().replace('_heads": 2', '_heads": 4, "num_key_value_heads": 2'))
    report = after(edited(dense, tmp_path / "grouped", halve_heads), values_into_out)
    assert report.passed and OUT in rescaled(report)


def test_a_selected_layer_is_judged_with_its_unselected_norm(dense):
    report = after(dense, norm_into_qkv, layers="q_proj$")
    assert report.passed and rescaled(report) == {QKV[0]}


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


@pytest.mark.parametrize("factor", [1.0, 3.0])
def test_a_norm_that_changed_alone_is_no_rescaling(tmp_path, factor):
    name = "model.layers.0.input_layernorm.weight"

    def spoil(arrays):
        arrays[name] *= factor * np.random.default_rng(0).normal(1, 0.03, arrays[name].shape)

    dense = dense_llama(tmp_path / "dense", layers=1)
    report = compare(quantized(edited(dense, tmp_path / "spoilt", spoil), tmp_path / "out"), dense)
    assert [(f.code, f.tensor) for f in report.findings] == [("weight-differs", name)]


ATTENTION, MLP = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]


@pytest.mark.parametrize(
    ("model_type", "source", "readers", "is_sound"),
    [
        ("llama", "input_layernorm", MLP, False),
        ("gemma2", "post_attention_layernorm", MLP, False),
        ("gemma2", "pre_feedforward_layernorm", MLP, True),
        ("olmo2", "post_attention_layernorm", MLP, False),
        ("cohere", "input_layernorm", ATTENTION, False),
        ("cohere", "input_layernorm", ATTENTION + MLP, True),
        ("mixtral", "post_attention_layernorm", ["w1", "w3", "gate"], True),
        ("deepseek_v3", "input_layernorm", ["q_a_proj"], False),
        ("bert", "attention.output.LayerNorm", ["intermediate.dense"], False),
        ("gpt_neox", "dense_h_to_4h", ["dense_4h_to_h"], False),
        ("opt", "fc1", ["fc2"], True),
    ],
)
def test_factors_must_go_where_the_model_sends_its_values(tmp_path, model_type, source, readers, is_sound):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "dense")
    offset = model_type == "gemma2"

    def smooth(arrays):
        for name, values in arrays.items():
            module, _, part = name.rpartition(".")
            if module.endswith(f".{source}"):
                arrays[name] = ((values + offset).T / FACTORS[: len(values)]).T - offset
            elif module.endswith(tuple(f".{reader}" for reader in readers)) and part == "weight":
                values *= FACTORS[: values.shape[1]]

    scaled = edited(tmp_path / "dense", tmp_path / "scaled", smooth)
    ids = torch.arange(3, 11)[None]
    with torch.no_grad():
        before, after = (
            type(model).from_pretrained(path, dtype=torch.float32)(ids)[0]
            for path in (tmp_path / "dense", scaled)
        )
    assert bool((after - before).norm() < 0.02 * before.norm()) == is_sound
    assert compare(quantized(scaled, tmp_path / "w4"), tmp_path / "dense").passed == is_sound
