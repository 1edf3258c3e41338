"""Exact paths and refusals, on weights made for each."""

import json
from dataclasses import replace

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    QKV,
    W4,
    largest_change,
    one_layer,
    save_weights,
    schemes_of,
    stored_bytes,
)
from tests.support.fixtures import fixture
from tests.support.weights import random_weight
from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.named_schemes import MXFP4, NVFP4
from weighbridge.converters.planning.planner import make_plan
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.scheme import FP8, FP8_DYNAMIC, WHOLE, Element, Scheme, TransformKind, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor


def converts_exactly(source, tmp_path, to, **options):
    report = weighbridge.convert(source, tmp_path / "out", to, exact=True, **options)
    assert report.passed and report.fidelity == "exact"
    assert largest_change(weighbridge.open(tmp_path / "out"), weighbridge.open(source)) < 1e-15
    return schemes_of(tmp_path / "out")


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((6, 10), "int2-g64"),
        ((7, 10), "int2-g64"),
        ((7, 11), "int2-g64-asym"),
        ((4, 12), "int3-g64"),
        ((1, 16), "int4-g64"),
        ((12, 16), "int2-g64-fpzero"),
    ],
)
def test_codes_narrow_to_the_bits_in_use(tmp_path, codes, expected):
    assert converts_exactly(one_layer(tmp_path / "in", code_range=codes), tmp_path, "humming") == {
        DOWN: expected
    }


def test_one_wide_code_in_the_last_place_prevents_narrowing(tmp_path):
    weight = random_weight(W4, (512, 1024), name=DOWN, code_range=(6, 10))
    weight.codes.tensor.values.view(np.uint8)[-1, -1] = 0xF0
    source = save_weights(tmp_path / "in", "compressed-tensors", [weight])
    assert converts_exactly(source, tmp_path, "humming") == {DOWN: "int4-g64"}


@pytest.mark.parametrize(("option", "expected"), [("keep_bits", "int4-g64"), ("symmetric", "int3-g64")])
def test_narrowing_can_be_limited(tmp_path, option, expected):
    source = one_layer(tmp_path / "in", code_range=(7, 11))
    assert converts_exactly(source, tmp_path, "humming", **{option: True}) == {DOWN: expected}


def test_experts_gain_no_zero_points(tmp_path):
    weight = random_weight(W4, (64, 128), name="model.layers.0.mlp.experts.0.up_proj", code_range=(7, 11))
    source = save_weights(tmp_path / "in", "compressed-tensors", [weight])
    assert set(converts_exactly(source, tmp_path, "humming").values()) == {"int3-g64"}


def test_fused_siblings_get_one_scheme(tmp_path):
    schemes = (W4, Scheme(integer(2), 1, 32, "BF16", "int"), Scheme(integer(3), 1, WHOLE, "BF16"))
    weights = [random_weight(scheme, (64, 128), name=name) for scheme, name in zip(schemes, QKV, strict=True)]
    source = save_weights(tmp_path / "in", "compressed-tensors", weights)
    assert set(converts_exactly(source, tmp_path, "humming").values()) == {"int4-g32-asym"}


def test_a_quantized_layer_with_a_dense_sibling_is_refused_for_humming(tmp_path):
    dense = {f"{QKV[1]}.weight": InMemory("BF16", np.ones((64, 128)))}
    weights = [random_weight(W4, (64, 128), name=name) for name in (QKV[0], DOWN)]
    source = save_weights(tmp_path / "in", "compressed-tensors", weights, dense)
    with pytest.raises(weighbridge.RefusedError, match="q_proj: servers fuse it with a dense layer"):
        weighbridge.convert(source, tmp_path / "out", "humming")
    assert weighbridge.convert(source, tmp_path / "out", "humming", allow_lossy=True).passed
    assert list(schemes_of(tmp_path / "out")) == [DOWN]


@pytest.mark.parametrize(
    ("source_format", "scheme", "shape", "to", "expected"),
    [
        ("gptq", replace(W4, cell_columns=128), (64, 576), "humming", "int4-g64"),
        ("gptq", replace(W4, cell_columns=64), (64, 96), "compressed-tensors", "int4-g32"),
        ("compressed-tensors", Scheme(FP8, 128, 128, "BF16"), (200, 256), "humming", "fp8e4m3-g128"),
        ("compressed-tensors", Scheme(FP8, 192, 192, "BF16"), (192, 384), "humming", "fp8e4m3-g192"),
        ("compressed-tensors", replace(W4, zero="int"), (40, 128), "humming", "int4-g64-fpzero"),
        ("compressed-tensors", Scheme(integer(5), 1, 64, "BF16"), (64, 128), "gptq", "int8-g64"),
        ("compressed-tensors", Scheme(integer(3), 1, 64, "BF16"), (64, 128), "awq", "int4-g64"),
        (
            "humming",
            Scheme(Element("float", 6, 3), 1, 64, "BF16"),
            (64, 128),
            "compressed-tensors",
            "fp8e4m3-g64",
        ),
        ("compressed-tensors", MXFP4, (64, 128), "modelopt", "nvfp4"),
    ],
)
def test_the_exact_path_is_found(tmp_path, source_format, scheme, shape, to, expected):
    source = one_layer(tmp_path / "in", scheme, shape, source_format)
    assert converts_exactly(source, tmp_path, to)[DOWN].startswith(expected)


@pytest.mark.parametrize(
    ("scheme", "shape", "reason"),
    [
        (replace(W4, cell_columns=16), (64, 48), "multiple of 32 columns"),
        (W4, (100, 128), "multiple of 8 rows"),
        (replace(W4, cell_columns=8), (64, 128), "multiple of 16 columns"),
    ],
)
def test_shapes_that_humming_would_get_wrong_are_refused(tmp_path, scheme, shape, reason):
    with pytest.raises(weighbridge.RefusedError, match=f"{DOWN}: .*{reason}"):
        weighbridge.convert(one_layer(tmp_path / "in", scheme, shape), tmp_path / "out", "humming")


def test_fractional_zero_points_cannot_go_to_compressed_tensors(tmp_path):
    source = one_layer(tmp_path / "in", replace(W4, zero="float"), format_name="humming")
    with pytest.raises(weighbridge.RefusedError, match="whole zero points"):
        weighbridge.convert(source, tmp_path / "out", "compressed-tensors")


def test_rounded_scales_state_their_bound_and_exact_refuses_them(tmp_path):
    source = one_layer(tmp_path / "in", replace(W4, scale_dtype="F32"))
    with pytest.raises(weighbridge.RefusedError, match="not exact"):
        weighbridge.convert(source, tmp_path / "out", "humming", exact=True)
    report = weighbridge.convert(source, tmp_path / "out", "humming")
    change = largest_change(weighbridge.open(tmp_path / "out"), weighbridge.open(source))
    assert report.fidelity == "rounded"
    assert 0 < change <= report.check("plan").figures["bound"] <= 2**-8
    assert report.check("weights").figures["max_error"] == pytest.approx(change, rel=1e-3)


def test_scales_beyond_float16_are_not_called_rounded(tmp_path):
    weight = random_weight(W4, (64, 128), name=DOWN)
    weight = replace(weight, scales=InMemory("BF16", np.full((64, 2), 1e-9)))
    source = save_weights(tmp_path / "in", "compressed-tensors", [weight])
    with pytest.raises(weighbridge.RefusedError, match="lossy"):
        weighbridge.convert(source, tmp_path / "out", "humming", dtype="float16")


def test_a_value_beyond_float16_is_refused_even_without_read_back(tmp_path):
    big = {"model.norm.weight": InMemory("BF16", [1.0, -1e6])}
    source = save_weights(
        tmp_path / "in", "compressed-tensors", [random_weight(W4, (64, 128), name=DOWN)], big
    )
    with pytest.raises(weighbridge.RefusedError, match=r"model\.norm\.weight holds values beyond"):
        weighbridge.convert(source, tmp_path / "out", "dense", dtype="float16", verify=False)
    assert not (tmp_path / "out").exists()


def test_a_reciprocal_global_scale_returns_bit_for_bit(tmp_path):
    values = np.random.default_rng(0).uniform(100, 10000, 40).astype(np.float32)
    assert (1 / (1 / values) != values).any()
    weights = [
        replace(
            random_weight(NVFP4, (8, 32), name=f"model.layers.{n}.mlp.down_proj"),
            global_scale=Factor.of(value, True),
        )
        for n, value in enumerate(values)
    ]
    source = save_weights(tmp_path / "in", "compressed-tensors", weights)
    assert weighbridge.convert(source, tmp_path / "there", "humming").fidelity == "rounded"
    assert weighbridge.convert(tmp_path / "there", tmp_path / "back", "compressed-tensors").passed
    assert stored_bytes(tmp_path / "back") == stored_bytes(source)


def test_microscaled_siblings_share_a_global_scale_as_nvfp4(tmp_path):
    weights = [random_weight(MXFP4, (64, 128), name=name) for name in QKV]
    weights[0] = replace(weights[0], scales=InMemory("F8_E8M0", weights[0].scales.read_floats() * 8))
    converts_exactly(save_weights(tmp_path / "in", "compressed-tensors", weights), tmp_path, "modelopt")
    assert (
        len({w.global_scale.multipliers()[0] for w in weighbridge.open(tmp_path / "out").weights.values()})
        == 1
    )


def test_an_output_transform_is_folded_into_the_bias_too(tmp_path):
    weight = random_weight(replace(W4, output_transform=TransformKind("hadamard", 16)), (64, 128), name=DOWN)
    bias = np.linspace(-1, 1, 64)
    source = save_weights(
        tmp_path / "in", "compressed-tensors", [weight], {f"{DOWN}.bias": InMemory("F32", bias)}
    )
    expected = (weight.output_transform.matrices()[0] @ bias.reshape(4, 16, 1)).reshape(64)
    for to, options in (("dense", {"dtype": "float32"}), ("humming", {"allow_lossy": True})):
        assert weighbridge.convert(source, tmp_path / to, to, **options).passed
        found = weighbridge.open(tmp_path / to).tensors[f"{DOWN}.bias"].read_floats()
        np.testing.assert_allclose(found, expected, atol=2**-7)


def test_a_scheme_is_no_consent_to_losing_the_kv_cache(tmp_path):
    source = fixture("compressed-tensors/fp8-static-kv")
    with pytest.raises(weighbridge.RefusedError, match="KV cache"):
        weighbridge.convert(source, tmp_path / "out", "humming", scheme="w4a16-g64")
    report = weighbridge.convert(source, tmp_path / "out", "dense")
    assert {"activations-dropped", "kv-cache-dropped"} <= {finding.code for finding in report.findings}


def test_allow_lossy_requantizes_only_the_modules_that_need_it(tmp_path):
    weights = [
        random_weight(W4, (64, 128), name=QKV[0]),
        random_weight(replace(W4, reordered=True), (64, 128), name=DOWN),
    ]
    source = save_weights(tmp_path / "in", "gptq", weights)
    report = weighbridge.convert(source, tmp_path / "out", "humming", allow_lossy=True)
    assert {layer.module: layer.fidelity for layer in report.check("weights").layers} == {
        QKV[0]: "exact",
        DOWN: "lossy",
    }


@pytest.mark.parametrize("seed", range(12))
def test_random_integer_layers_go_to_humming_and_back_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    bits = int(rng.choice([2, 3, 4, 8]))
    low, high = sorted(rng.choice(2**bits + 1, 2, replace=False))
    scheme = Scheme(integer(bits), 1, int(rng.choice([WHOLE, 32, 64])), "BF16", rng.choice([None, "int"]))
    source = one_layer(
        tmp_path / "in", scheme, (int(rng.choice([8, 32, 72])), 192), seed=seed, code_range=(low, high)
    )
    converts_exactly(source, tmp_path, "humming")
    assert weighbridge.convert(tmp_path / "out", tmp_path / "back", "compressed-tensors", exact=True).passed
    assert largest_change(weighbridge.open(tmp_path / "back"), weighbridge.open(source)) == 0


def test_new_codes_are_not_left_beside_a_dense_sibling_either(tmp_path):
    dense = {f"{QKV[1]}.weight": InMemory("BF16", np.ones((64, 128)))}
    weights = [random_weight(replace(W4, reordered=True), (64, 128), name=name) for name in (QKV[0], DOWN)]
    source = save_weights(tmp_path / "in", "gptq", weights, dense)
    assert weighbridge.convert(source, tmp_path / "out", "humming", allow_lossy=True).passed
    assert list(schemes_of(tmp_path / "out")) == [DOWN]


def test_experts_that_get_new_codes_get_one_scheme(tmp_path):
    scheme = replace(W4, cell_columns=128, reordered=True)
    weights = [
        random_weight(scheme, shape, name=f"model.layers.0.mlp.experts.0.{name}_proj")
        for name, shape in (("up", (192, 256)), ("down", (256, 192)))
    ]
    source = save_weights(tmp_path / "in", "gptq", weights)
    assert weighbridge.convert(source, tmp_path / "out", "compressed-tensors", allow_lossy=True).passed
    assert set(schemes_of(tmp_path / "out").values()) == {"int4-g64"}


@pytest.mark.parametrize(
    ("bits", "dtype", "stored"), [(2, "BF16", "F16"), (3, "BF16", "F16"), (3, "F16", "F32")]
)
def test_zero_points_become_the_centers_of_a_package(tmp_path, bits, dtype, stored):
    source = one_layer(tmp_path / "in", Scheme(integer(bits), 1, 64, dtype, "int"))
    assert weighbridge.convert(source, tmp_path / "out.pt", "rotorquant", model_id="org/base").passed
    weighbridge.convert(source, tmp_path / "base", "dense")
    written = weighbridge.open(tmp_path / "out.pt", base=tmp_path / "base")
    assert written.weights[DOWN].centers.dtype == stored
    assert largest_change(written, weighbridge.open(source)) == 0


def test_weight_only_fp8_needs_no_calibration_for_modelopt(tmp_path):
    source = one_layer(tmp_path / "in", Scheme(FP8, WHOLE, WHOLE, "F32"))
    assert weighbridge.convert(source, tmp_path / "out", "modelopt").passed
    written = weighbridge.open(tmp_path / "out")
    assert str(written.weights[DOWN].scheme) == "fp8e4m3-channel a:fp8e4m3-token-dynamic"
    assert largest_change(written, weighbridge.open(source)) == 0


def test_a_small_global_scale_grows_so_that_the_dict_does_not_clip_activations(tmp_path):
    weight = random_weight(NVFP4, (64, 128), name=DOWN)
    scales = InMemory("F8_E4M3", weight.scales.read_floats() * 128)
    weight = replace(weight, scales=scales, global_scale=Factor.of(1e-4))
    source = save_weights(tmp_path / "in", "humming", [weight])
    assert weighbridge.convert(source, tmp_path / "out.pt", "nvfp4").passed
    written = weighbridge.open(tmp_path / "out.pt")
    assert written.weights[DOWN].global_scale.multipliers() == np.float32(1e-4) * 1024
    assert largest_change(written, weighbridge.open(source)) == 0


def test_a_bias_does_not_hide_that_a_reader_altered_the_activations(tmp_path):
    bias = {f"{DOWN}.bias": InMemory("BF16", np.ones(64))}
    weights = [random_weight(W4, (64, 128), name=DOWN)]
    source = weighbridge.open(save_weights(tmp_path / "in", "gptq", weights, bias))
    source.altered[DOWN] = "has other activations"
    with pytest.raises(weighbridge.RefusedError, match="has other activations"):
        make_plan(source, ADAPTERS["gptq"], ConvertOptions(), False)
    plan = make_plan(source, ADAPTERS["gptq"], ConvertOptions(scheme="w4a16-g64"), False)
    assert plan.fidelity == "lossy" and not plan.losses


@pytest.mark.parametrize("to", ["gptq", "dense"])
def test_a_pattern_that_would_have_no_effect_is_refused(tmp_path, to):
    with pytest.raises(weighbridge.WeighbridgeError, match="--exclude"):
        weighbridge.convert(one_layer(tmp_path / "in"), tmp_path / "out", to, allow_lossy=True, exclude="mlp")


@pytest.mark.parametrize("lost", ["tensor", "activations"])
def test_the_read_back_notices_what_a_plan_drops_unannounced(tmp_path, monkeypatch, lost):
    def careless(*arguments):
        plan = make_plan(*arguments)
        if lost == "tensor":
            del plan.result.tensors["extra"]
        else:
            weight = plan.result.weights[DOWN]
            plan.result.weights[DOWN] = replace(weight, scheme=replace(weight.scheme, activations=None))
        return plan

    weights = [random_weight(Scheme(FP8, 1, WHOLE, "BF16", activations=FP8_DYNAMIC), (64, 128), name=DOWN)]
    source = save_weights(tmp_path / "in", "compressed-tensors", weights, {"extra": InMemory("BF16", [1.0])})
    monkeypatch.setattr("weighbridge.converters.target_choice.make_plan", careless)
    assert not weighbridge.convert(source, tmp_path / "out", "compressed-tensors").passed


def with_settings(tmp_path, tensors, group=None, **settings):
    """One quantized layer beside a dense one, and more in its config."""
    tensors = {f"{QKV[0]}.weight": InMemory("BF16", np.ones((64, 128))), **tensors}
    source = save_weights(
        tmp_path / "in", "compressed-tensors", [random_weight(W4, (64, 128), name=DOWN)], tensors
    )
    config = json.loads((source / "config.json").read_text())
    quantization = config["quantization_config"]
    quantization |= {"ignore": ["lm_head"], **settings}
    quantization["config_groups"]["group_0"]["targets"] = [DOWN]
    quantization["config_groups"] |= {"inputs": group} if group else {}
    (source / "config.json").write_text(json.dumps(config))
    return source


def test_a_group_of_activations_alone_is_not_called_the_kv_cache(tmp_path):
    inputs = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    scale = f"{QKV[0]}.input_scale"
    group = {"targets": [QKV[0]], "input_activations": inputs}
    source = with_settings(tmp_path, {scale: InMemory("F32", [0.5])}, group)
    with pytest.raises(weighbridge.RefusedError, match=f"{QKV[0]}: only its activations") as refusal:
        weighbridge.convert(source, tmp_path / "out", "gptq")
    assert "KV" not in str(refusal.value)
    for to, code in (("gptq", "lossy-conversion"), ("dense", "activations-dropped")):
        report = weighbridge.convert(source, tmp_path / to, to, allow_lossy=True)
        found = {(finding.code, finding.tensor or finding.file) for finding in report.findings}
        assert report.passed and {(code, QKV[0]), ("left-out", scale)} <= found
        assert "KV" not in str(report.findings)


def test_a_group_of_activations_alone_is_kept_and_compared(tmp_path):
    inputs = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}
    source = with_settings(tmp_path, {}, {"targets": ["re:.*q_proj"], "input_activations": inputs})
    assert converts_exactly(source, tmp_path, "compressed-tensors")
    other = with_settings(
        tmp_path / "other", {}, {"targets": [QKV[0]], "input_activations": inputs | {"type": "int"}}
    )
    report = weighbridge.verify(other, source, checks="weights")
    assert not report.passed and [finding.code for finding in report.findings] == ["activations-differ"]


def test_a_rotation_that_cancels_in_attention_is_no_loss(tmp_path):
    places = [{"location": place, "targets": ["LlamaAttention"]} for place in ("q_attn", "k_cache")]
    rotation = {"config_groups": {"R3": {"type": "hadamard", "head_dim": 64, "apply": places}}}
    assert converts_exactly(with_settings(tmp_path, {}, transform_config=rotation), tmp_path, "gptq")
