import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    QKV,
    codes_of,
    contents,
    dense_llama,
    save_tensors,
    save_weights,
    schemes_of,
    stored_bytes,
)
from tests.support.fixtures import fixture
from tests.support.weights import random_weight
from weighbridge.converters.planning.named_schemes import NVFP4
from weighbridge.ir.tensor import InMemory


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_llama(tmp_path_factory.mktemp("dense") / "model", layers=1)


def error_of(path, dense, module=DOWN):
    wanted = weighbridge.open(dense).dequantize(module)
    found = weighbridge.open(path, base=dense).dequantize(module)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


# The limits are a little above what theory gives for Gaussian weights.
@pytest.mark.parametrize(
    ("to", "scheme", "stored", "limit"),
    [
        ("compressed-tensors", "w4a16-g64", "int4-g64", 0.105),
        ("humming", "w3a16-g32-asym", "int3-g32-asym", 0.18),
        ("gptq", "w8a16-channel", "int8-channel", 0.008),
        ("awq", "w4a16-g128-asym", "int4-g128-asym", 0.105),
        ("compressed-tensors", "w8a8", "int8-channel a:int8-token-dynamic", 0.008),
        ("compressed-tensors", "fp8", "fp8e4m3-channel a:fp8e4m3-token-dynamic", 0.03),
        ("humming", "fp8-block", "fp8e4m3-b128x128 a:fp8e4m3-g128-dynamic", 0.03),
        ("compressed-tensors", "fp8a16-tensor", "fp8e4m3-tensor", 0.03),
        ("modelopt", "nvfp4a16", "nvfp4", 0.09),
        ("compressed-tensors", "mxfp4a16", "mxfp4", 0.12),
        ("nvfp4", "mxfp4", "mxfp4 a:fp4e2m1-g32-static", 0.13),
        ("rotorquant", "rotorquant", "codebook3-g128-rotor", 0.19),
        ("rotorquant", "rotorquant-g64-rank16", "codebook3-g64-rotor-rank16", 0.16),
    ],
)
def test_rounding_to_nearest_has_the_error_that_it_reports(tmp_path, dense, to, scheme, stored, limit):
    output = tmp_path / ("out.pt" if to == "rotorquant" else "out")
    report = weighbridge.convert(dense, output, to, scheme=scheme, model_id="org/base")
    assert report.passed and report.fidelity == "lossy"
    layer = next(layer for layer in report.check("weights").layers if layer.module == DOWN)
    assert layer.scheme == stored
    assert layer.figures["relative_error"] == pytest.approx(error_of(output, dense), rel=1e-3)
    assert error_of(output, dense) < limit


def test_the_scale_search_beats_the_plain_rule(tmp_path, dense):
    weighbridge.convert(dense, tmp_path / "out", "compressed-tensors", scheme="w4a16-g64")
    groups = weighbridge.open(dense).dequantize(DOWN).reshape(-1, 64)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 7.5
    plain = np.linalg.norm(np.clip(np.rint(groups / steps), -8, 7) * steps - groups) / np.linalg.norm(groups)
    assert error_of(tmp_path / "out", dense) < 0.97 * plain


def test_fused_siblings_share_their_global_scale(tmp_path, dense):
    report = weighbridge.convert(dense, tmp_path / "out", "compressed-tensors", scheme="nvfp4")
    weights = weighbridge.open(tmp_path / "out").weights
    scales = {module: weights[module].global_scale.multipliers()[0] for module in (*QKV, DOWN)}
    assert len({scales[module] for module in QKV}) == 1 and scales[DOWN] != scales[QKV[0]]
    assert "activation-scale-assumed" in codes_of(report, "warning")


def test_a_hadamard_transform_is_kept_where_it_can_be_and_refused_elsewhere(tmp_path, dense):
    options = {"scheme": "nvfp4a16", "transform": "hadamard"}
    assert weighbridge.convert(dense, tmp_path / "out", "humming", **options).passed
    assert schemes_of(tmp_path / "out")[DOWN] == "nvfp4-hadamard16"
    assert error_of(tmp_path / "out", dense) < 0.09
    with pytest.raises(weighbridge.RefusedError, match="transform"):
        weighbridge.convert(dense, tmp_path / "other", "modelopt", **options)


@pytest.mark.usefixtures("many_cores")
def test_the_same_input_gives_the_same_bytes(tmp_path, dense):
    for workers in (1, 2):
        weighbridge.convert(dense, tmp_path / str(workers), "humming", scheme="w4a16-g64", workers=workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    assert str(dense.parent).encode() not in b"".join(contents(tmp_path / "1").values())


def test_a_source_that_has_the_scheme_keeps_its_codes(tmp_path, dense):
    weighbridge.convert(dense, tmp_path / "first", "compressed-tensors", scheme="w4a16-g64")
    report = weighbridge.convert(
        tmp_path / "first", tmp_path / "again", "compressed-tensors", scheme="w4a16-g64"
    )
    assert report.fidelity == "exact"
    assert stored_bytes(tmp_path / "again") == stored_bytes(tmp_path / "first")


def test_include_and_exclude_choose_the_layers(tmp_path, dense):
    weighbridge.convert(
        dense, tmp_path / "out", "compressed-tensors", scheme="w4a16", include="mlp", exclude="gate|up"
    )
    assert list(schemes_of(tmp_path / "out")) == [DOWN]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name a scheme"),
        ({"scheme": "w4a16-g96"}, "groups of 96 do not divide"),
        ({"scheme": "int4"}, "is not a scheme"),
        ({"scheme": "w4a16", "include": "nothing"}, "matches no matrix"),
        ({"scheme": "w4a16", "exclude": "k_proj"}, "its siblings"),
        ({"scheme": "w4a16", "exact": True}, "not exact"),
        ({"scheme": "fp8-static"}, "--calibration"),
        ({"scheme": "nvfp4"}, "a16"),
    ],
)
def test_what_cannot_be_quantized_is_refused_with_a_way_out(tmp_path, dense, options, message):
    with pytest.raises(weighbridge.WeighbridgeError, match=message):
        weighbridge.convert(dense, tmp_path / "out", "humming", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["w4a16-g32", "nvfp4a16", "fp8a16-tensor"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, scheme):
    values = np.ones((32, 64))
    values[31, 63] = np.nan
    source = save_tensors(tmp_path / "in", {f"{DOWN}.weight": InMemory("BF16", values)}, {})
    with pytest.raises(weighbridge.CheckpointError, match=f"{DOWN}: the weight holds NaN"):
        weighbridge.convert(source, tmp_path / "out", "compressed-tensors", scheme=scheme)


def test_groups_of_zeros_stay_zero(tmp_path):
    values = np.random.default_rng(0).normal(size=(32, 64))
    values[3] = 0
    source = save_tensors(tmp_path / "in", {f"{DOWN}.weight": InMemory("BF16", values)}, {})
    for scheme in ("w4a16-g32-asym", "nvfp4a16", "mxfp4a16"):
        assert weighbridge.convert(source, tmp_path / scheme, "compressed-tensors", scheme=scheme).passed
        assert not weighbridge.open(tmp_path / scheme).dequantize(DOWN)[3].any()


@pytest.mark.parametrize(
    ("include", "stored", "setting"),
    [("lm_head", False, True), ("lm_head", True, True), ("embed", False, True), ("embed", False, None)],
)
def test_quantizing_a_tied_head_or_embedding_unties_them(tmp_path, dense, include, stored, setting):
    model = weighbridge.open(dense)
    embedding = model.tensors["model.embed_tokens.weight"]
    tensors = {name: tensor for name, tensor in model.tensors.items() if name != "lm_head.weight"}
    config = {key: value for key, value in model.config.items() if key != "tie_word_embeddings"}
    source = save_tensors(
        tmp_path / "in",
        tensors | ({"lm_head.weight": InMemory("BF16", embedding.read_floats())} if stored else {}),
        config | ({"tie_word_embeddings": True} if setting else {"model_type": "smollm3"}),  # tied by default
    )
    options = {"scheme": "w8a16-channel", "include": f"mlp|{include}"}
    report = weighbridge.convert(source, tmp_path / "out", "compressed-tensors", **options)
    written = weighbridge.open(tmp_path / "out")
    assert "head-untied" in codes_of(report, "warning") and written.config["tie_word_embeddings"] is False
    assert ("lm_head" in written.weights) == (include == "lm_head")
    np.testing.assert_allclose(written.dequantize("lm_head"), embedding.read_floats(), atol=2e-3)
    assert weighbridge.verify(tmp_path / "out", against=source, checks=["weights"]).passed

    options = {"scheme": "w8a16-channel", "include": "mlp", "exclude": "lm_head"}
    weighbridge.convert(source, tmp_path / "tied", "compressed-tensors", **options)
    assert weighbridge.open(tmp_path / "tied").config.get("tie_word_embeddings") is setting


def test_a_scheme_gives_siblings_one_global_scale_even_if_they_fit_it(tmp_path):
    weights = [random_weight(NVFP4, (64, 128), seed, name=name) for seed, name in enumerate((*QKV, DOWN))]
    source = save_weights(tmp_path / "in", "humming", weights)
    report = weighbridge.convert(source, tmp_path / "out", "modelopt", scheme="nvfp4a16")
    written = weighbridge.open(tmp_path / "out").weights
    assert len({written[module].global_scale.multipliers()[0] for module in QKV}) == 1
    assert [layer.module for layer in report.check("weights").layers if layer.fidelity == "exact"] == [DOWN]


def test_without_a_scheme_a_layer_that_fits_none_stays_dense(tmp_path):
    source = dense_llama(tmp_path / "in", layers=1, hidden=96, inner=200)
    report = weighbridge.convert(source, tmp_path / "out", "humming", allow_lossy=True)
    assert [finding.tensor for finding in report.findings if finding.code == "left-dense"] == [DOWN]
    assert len(schemes_of(tmp_path / "out")) == 6


@pytest.mark.parametrize("options", [{"scheme": "w4a16-g32"}, {"scheme": "nvfp4a16"}, {"allow_lossy": True}])
@pytest.mark.parametrize("shape", [(128, 0), (0, 128)])
def test_an_empty_matrix_is_refused_by_name_and_can_be_left_out(tmp_path, shape, options):
    shapes = {DOWN: shape, "model.layers.0.self_attn.o_proj": (128, 128)}
    tensors = {f"{module}.weight": InMemory("BF16", np.ones(shape)) for module, shape in shapes.items()}
    source = save_tensors(tmp_path / "in", tensors, {"dtype": "bfloat16"})
    with pytest.raises(weighbridge.RefusedError, match=r"down_proj.*has no weights"):
        weighbridge.convert(source, tmp_path / "out", "humming", **options)
    assert weighbridge.convert(source, tmp_path / "out", "humming", exclude=DOWN, **options).passed


def test_a_residual_that_is_too_large_is_refused_in_the_plan(tmp_path, dense):
    options = {"scheme": "rotorquant-rank200", "model_id": "org/base", "dry_run": True}
    with pytest.raises(weighbridge.RefusedError, match="rank 200 is larger"):
        weighbridge.convert(dense, tmp_path / "out.pt", "rotorquant", **options)


@pytest.mark.parametrize("every", [4096, 128])
def test_a_codebook_keeps_weights_that_lie_far_out(tmp_path, every):
    rng = np.random.default_rng(0)
    values = rng.normal(size=64 * 384)
    values[5::every] = rng.choice([-30, 30], len(values) // every)
    tensors = {f"{DOWN}.weight": InMemory("BF16", values.reshape(64, 384))}
    source, package = save_tensors(tmp_path / "in", tensors, {}), tmp_path / "out.pt"
    assert weighbridge.convert(source, package, "rotorquant", scheme="rotorquant", model_id="org/base").passed
    found = weighbridge.open(package, base=source).dequantize(DOWN).reshape(-1)
    np.testing.assert_allclose(found[5::every], values[5::every], rtol=0.25)


def test_weights_on_the_grid_may_leave_it_under_a_shared_global_scale(tmp_path):
    package, base = fixture("nvfp4/wush-variants.pt"), fixture("nvfp4/base")
    weighbridge.convert(package, tmp_path / "dense", "dense", base=base, dtype="float16")
    assert weighbridge.convert(tmp_path / "dense", tmp_path / "out", "modelopt", scheme="nvfp4a16").passed


def test_weights_on_the_grid_may_leave_it_under_a_transform(tmp_path):
    source, options = (
        fixture("compressed-tensors/nvfp4-w4a4"),
        {"scheme": "nvfp4a16", "transform": "hadamard"},
    )
    assert weighbridge.convert(source, tmp_path / "out", "compressed-tensors", **options).passed
