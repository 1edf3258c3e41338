import shutil
from dataclasses import replace

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    QKV,
    W4,
    codes_of,
    dense_llama,
    one_layer,
    save_tensors,
    save_weights,
)
from tests.support.comparing import compare, edited, quantized
from tests.support.faults import Files
from tests.support.fixtures import fixture
from tests.support.weights import pack, random_weight
from weighbridge.converters.planning.named_schemes import NVFP4
from weighbridge.ir.reference import unpack_reference
from weighbridge.ir.scheme import FP8, FP8_DYNAMIC, FP8_STATIC, WHOLE, Scheme
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor, StaticScale


@pytest.fixture
def dense(tmp_path):
    return dense_llama(tmp_path / "dense")


@pytest.mark.parametrize("to", ["humming", "gptq", "awq", "dense"])
def test_a_difference_is_named_by_module_row_and_column(cli, tmp_path, to):
    weight = random_weight(W4, (64, 128), name=DOWN, code_range=(6, 10))
    codes = unpack_reference(weight.codes, 0, 64)
    codes[37, 101] ^= 1
    reference = save_weights(tmp_path / "reference", "compressed-tensors", [weight])
    faulty = save_weights(tmp_path / "faulty", "compressed-tensors", [replace(weight, codes=pack(codes, 4))])
    weighbridge.convert(faulty, tmp_path / "out", to)
    code, output, _ = cli("verify", tmp_path / "out", "--against", reference, "--checks", "weights")
    assert code == 1
    assert f"{DOWN}: the values differ" in output and "at row 37, column 101)" in output


def test_narrowing_that_dropped_a_high_bit_is_caught(tmp_path):
    weight = random_weight(W4, (64, 128), name=DOWN, code_range=(6, 10))
    weighbridge.convert(
        save_weights(tmp_path / "narrow", "compressed-tensors", [weight]), tmp_path / "out", "humming"
    )
    codes = unpack_reference(weight.codes, 0, 64)
    codes[0, 0] += 4
    reference = save_weights(tmp_path / "wide", "compressed-tensors", [replace(weight, codes=pack(codes, 4))])
    assert codes_of(compare(tmp_path / "out", reference)) == {"weight-differs"}


@pytest.mark.parametrize("format_name", ["compressed-tensors", "modelopt"])
def test_a_global_scale_that_is_off_by_a_thousandth_is_no_rounding(tmp_path, format_name):
    weight = replace(random_weight(NVFP4, (64, 128), name=DOWN), global_scale=Factor.of(0.01))
    reference = save_weights(tmp_path / "reference", "humming", [weight])
    factor = Factor.of(0.01001).oriented(format_name == "compressed-tensors")
    found = save_weights(tmp_path / "found", format_name, [replace(weight, global_scale=factor)])
    assert not compare(found, reference).passed


def test_a_changed_activation_scale_fails(tmp_path):
    weight = random_weight(Scheme(FP8, WHOLE, WHOLE, "F32", activations=FP8_STATIC), (64, 128), name=DOWN)
    paths = [
        save_weights(
            tmp_path / str(scale),
            "compressed-tensors",
            [replace(weight, input_scale=StaticScale(Factor.of(scale)))],
        )
        for scale in (0.5, 0.25)
    ]
    assert codes_of(compare(*paths)) == {"activation-scale-differs"}


def test_lost_kv_quantization_is_lossy(tmp_path):
    source = fixture("compressed-tensors/fp8-static-kv")
    weighbridge.convert(source, tmp_path / "out", "humming", allow_lossy=True)
    report = compare(tmp_path / "out", source)
    assert report.fidelity == "lossy" and "kv-cache-differs" in codes_of(report, "warning")


@pytest.mark.parametrize("layers", [None, "self_attn"])
def test_a_changed_kv_scale_fails(tmp_path, layers):
    source, name = fixture("compressed-tensors/fp8-static-kv"), "model.layers.0.self_attn.k_scale"
    files = Files(source)
    files.content[name] = files.content[name] * 2
    report = compare(files.save(tmp_path / "changed"), source, layers=layers)
    assert [(f.code, f.severity, f.tensor) for f in report.findings] == [("kv-cache-differs", "error", name)]


def test_a_lost_or_added_tensor_fails(tmp_path, dense):
    smaller = edited(dense, tmp_path / "smaller", lambda arrays: arrays.pop("model.norm.weight"))
    assert codes_of(compare(smaller, dense)) == {"tensor-lost"}
    assert codes_of(compare(dense, smaller)) == {"tensor-added"}


def test_comparing_nothing_is_an_error(tmp_path):
    path = one_layer(tmp_path / "in")
    with pytest.raises(weighbridge.WeighbridgeError, match="nothing to compare"):
        compare(path, path, layers="no_such_layer")
    with pytest.raises(weighbridge.WeighbridgeError, match="nothing to compare"):
        compare(path, None)


def test_layers_narrows_the_check_and_the_report_says_so(dense):
    check = compare(dense, dense, layers="down_proj").check("weights")
    assert (len(check.layers), check.layers_total) == (2, 16)


def test_against_the_original_each_layer_gets_its_error(tmp_path, dense):
    report = compare(quantized(dense, tmp_path / "w4"), dense)
    errors = [
        layer.figures["relative_error"]
        for layer in report.check("weights").layers
        if layer.fidelity == "lossy"
    ]
    assert report.passed and report.fidelity == "lossy"
    assert len(errors) == 14 and all(0.08 < error < 0.11 for error in errors)


def test_error_that_the_scheme_cannot_explain_fails(tmp_path, dense):
    def halve(arrays):
        arrays[f"{DOWN}.weight"] *= 0.5

    report = compare(quantized(edited(dense, tmp_path / "halved", halve), tmp_path / "w4"), dense)
    assert [(f.code, f.tensor, f.count) for f in report.findings] == [("error-unexplained", DOWN, 1)]


def test_new_codes_need_allow_lossy(tmp_path, dense):
    first = quantized(dense, tmp_path / "w4")
    weighbridge.convert(first, tmp_path / "w3", "humming", scheme="w3a16-g32")
    assert not compare(tmp_path / "w3", first).passed
    assert compare(tmp_path / "w3", first, allow_lossy=True).fidelity == "lossy"


def test_against_a_dequantized_copy_one_code_counts(tmp_path):
    weight = random_weight(W4, (64, 128), name=DOWN)
    clean = save_weights(tmp_path / "clean", "compressed-tensors", [weight])
    weighbridge.convert(clean, tmp_path / "dense", "dense")
    assert compare(clean, tmp_path / "dense").fidelity == "rounded"
    codes = unpack_reference(weight.codes, 0, 64)
    codes[1, 2] ^= 1
    faulty = save_weights(tmp_path / "faulty", "compressed-tensors", [replace(weight, codes=pack(codes, 4))])
    assert codes_of(compare(faulty, tmp_path / "dense")) == {"weight-differs"}


def with_weights_of(model, folder):
    save_weights(folder, model.format, model.weights.values(), model.tensors)
    shutil.copy(model.origin.root / "config.json", folder)
    return folder


def test_a_fault_in_a_whole_layer_does_not_turn_a_copy_into_an_original(tmp_path, dense):
    weighbridge.convert(quantized(dense, tmp_path / "w4"), tmp_path / "copy", "dense")
    model = weighbridge.open(tmp_path / "w4")
    weight = model.weights[DOWN]
    model.weights[DOWN] = replace(weight, scales=InMemory("BF16", weight.scales.read_floats() * 1.02))
    faulty = with_weights_of(model, tmp_path / "faulty")
    for layers in (None, DOWN):
        report = compare(faulty, tmp_path / "copy", layers=layers)
        assert [(f.code, f.tensor, f.count) for f in report.findings] == [("weight-differs", DOWN, 1)]


def ternary(values):
    return 0.03 * np.sign(values) * (np.abs(values) > 0.5 * values.std())


def nearly_constant(values):
    return np.where(np.abs(values) > 3 * values.std(), values, 0.25)


def nearly_zero(values):
    return values * (np.abs(values) > 2.9 * values.std())


@pytest.mark.parametrize("scheme", ["w4a16-g64-asym", "w8a16-g64", "fp8a16", "nvfp4a16"])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("BF16", ternary),
        ("BF16", nearly_constant),
        ("BF16", nearly_zero),
        ("F16", lambda values: values / 2e4),
    ],
)
def test_an_original_of_few_values_is_not_taken_for_a_copy(tmp_path, scheme, dtype, shape):
    values = InMemory(dtype, shape(np.random.default_rng(0).normal(0, 0.02, (128, 256))))
    dense = save_tensors(tmp_path / "dense", {f"{DOWN}.weight": values}, {})
    assert weighbridge.convert(dense, tmp_path / "out", "humming", scheme=scheme).passed
    report = compare(tmp_path / "out", dense)
    assert report.passed and not report.findings


@pytest.mark.parametrize(("working", "stored"), [("BF16", "BF16"), ("F16", "BF16"), ("BF16", "F32")])
def test_a_copy_made_in_16_bit_arithmetic_is_held_to_the_last_code(tmp_path, working, stored):
    weight = random_weight(replace(W4, scale_dtype="F32"), (64, 128), name=DOWN)
    codes = unpack_reference(weight.codes, 0, 64)
    scales = InMemory(working, weight.scales.read_floats()).read_floats().repeat(64, axis=1)
    values = InMemory(working, (codes - 8.0) * scales).read_floats()
    copy = save_tensors(tmp_path / "copy", {f"{DOWN}.weight": InMemory(stored, values)}, {})
    clean = save_weights(tmp_path / "clean", "compressed-tensors", [weight])
    assert compare(clean, copy).fidelity == "rounded"
    backwards = compare(copy, clean)
    assert backwards.passed and codes_of(backwards, "warning") == {"rounded-twice"}
    codes[1, 2] ^= 1
    faulty = save_weights(tmp_path / "faulty", "compressed-tensors", [replace(weight, codes=pack(codes, 4))])
    assert codes_of(compare(faulty, copy)) == codes_of(compare(copy, faulty)) == {"weight-differs"}


@pytest.mark.parametrize(
    ("rows", "factor", "found"),
    [
        (slice(None), 1.2, "times its size"),
        (slice(None), 0.8, "times its size"),
        (slice(77, 78), 0, "in row 77"),
    ],
)
def test_rounding_explains_neither_another_size_nor_a_ruined_row(tmp_path, dense, rows, factor, found):
    def spoil(arrays):
        arrays[f"{DOWN}.weight"][rows] *= factor

    (finding,) = compare(
        quantized(edited(dense, tmp_path / "spoilt", spoil), tmp_path / "w4"), dense
    ).findings
    assert (finding.code, finding.tensor) == ("error-unexplained", DOWN) and found in finding.found


def test_a_nan_fails_on_either_side(tmp_path, dense):
    def spoil(arrays):
        arrays[f"{DOWN}.weight"][3, 5] = np.nan

    spoilt = edited(dense, tmp_path / "nan", spoil)
    for pair in ((spoilt, dense), (dense, spoilt), (quantized(dense, tmp_path / "w4"), spoilt)):
        report = compare(*pair, allow_lossy=True)
        assert [(f.severity, f.tensor) for f in report.findings] == [("error", DOWN)]


def with_config(source, folder, **changes):
    model = weighbridge.open(source)
    config = {key: value for key, value in (model.config | changes).items() if value is not None}
    return save_tensors(folder, model.tensors, config)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": 1e4}, "rope_theta"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_scaling": None}, "rope_scaling"),
        ({"rope_scaling": LLAMA3 | {"factor": 4.0}}, "rope_scaling.factor"),
        ({"num_attention_heads": 4}, "num_attention_heads"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"rope_theta": None, "rope_scaling": None, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, None),
        ({"pad_token_id": 3, "head_dim": 64}, None),
    ],
)
def test_a_config_that_computes_something_else_fails(tmp_path, dense, changes, key):
    reference = with_config(dense, tmp_path / "reference", rope_theta=5e5, rope_scaling=LLAMA3)
    report = compare(with_config(reference, tmp_path / "changed", **changes), reference)
    assert [(f.code, f.tensor) for f in report.findings] == ([("config-changed", key)] if key else [])
    assert report.passed == (key is None)


def test_a_tied_head_may_be_left_out_only_if_it_is_the_embedding(tmp_path, dense):
    def tie(arrays):
        arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]

    headless = edited(dense, tmp_path / "headless", lambda arrays: arrays.pop("lm_head.weight"))
    tied = with_config(headless, tmp_path / "tied", tie_word_embeddings=True)
    assert compare(tied, edited(dense, tmp_path / "stored", tie)).fidelity == "exact"
    assert "weight-differs" in codes_of(compare(tied, dense))
    assert codes_of(compare(headless, tied)) == {"config-changed"}


def test_other_activations_fail_and_added_ones_are_lossy(tmp_path):
    def saved(activations):
        weight = random_weight(
            Scheme(FP8, WHOLE, WHOLE, "F32", activations=activations), (64, 128), name=DOWN
        )
        scale = StaticScale(Factor.of(0.5)) if activations and activations.static else None
        return save_weights(
            tmp_path / str(activations), "compressed-tensors", [replace(weight, input_scale=scale)]
        )

    static, dynamic, none = map(saved, (FP8_STATIC, FP8_DYNAMIC, None))
    assert codes_of(compare(dynamic, static)) == {"activations-differ"}
    assert compare(dynamic, static, allow_lossy=True).fidelity == "lossy"
    assert compare(static, none).fidelity == compare(none, static).fidelity == "lossy"


def test_layers_selects_a_modules_bias(tmp_path):
    dense = dense_llama(tmp_path / "dense", bias=True)
    without = edited(dense, tmp_path / "without", lambda arrays: arrays.pop(f"{QKV[0]}.bias"))
    assert codes_of(compare(without, dense, layers="q_proj$")) == {"tensor-lost"}


def test_what_loaders_rename_compute_or_need_not_have_is_no_difference(tmp_path):
    values = InMemory("BF16", np.random.default_rng(0).normal(size=(8, 16)))
    old = {"language_model.model.layers.0.mlp.up_proj.weight": values, "rotary_emb.inv_freq": values}
    new = {"model.language_model.layers.0.mlp.up_proj.weight": values}
    new["model.language_model.layers.0.mlp.up_proj.bias"] = InMemory("BF16", np.zeros(8))
    paths = [save_tensors(tmp_path / name, tensors, {}) for name, tensors in (("old", old), ("new", new))]
    assert compare(*paths).fidelity == compare(*paths[::-1]).fidelity == "exact"
    other = save_tensors(tmp_path / "other", {"decoder.layers.0.mlp.up_proj.weight": values}, {})
    assert codes_of(compare(other, paths[0])) == {"tensor-added", "tensor-lost"}


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_split_experts_are_compared_with_their_stack(tmp_path, axes):
    rng, bank = np.random.default_rng(0), "model.layers.0.mlp.experts"
    gate_up, down = rng.normal(size=(3, 128, 128)), rng.normal(size=(3, 128, 64))
    stacks = {f"{bank}.gate_up_proj": gate_up, f"{bank}.down_proj": down}
    stacks = {name: InMemory("BF16", values.transpose(axes)) for name, values in stacks.items()}
    parts = {"gate": gate_up[:, :64], "up": gate_up[:, 64:], "down": down[[0, 2, 2]]}
    split = {
        f"{bank}.{n}.{leaf}_proj.weight": InMemory("BF16", parts[leaf][n]) for leaf in parts for n in range(3)
    }
    checkpoint = quantized(save_tensors(tmp_path / "split", split, {}), tmp_path / "w4")
    check = compare(checkpoint, save_tensors(tmp_path / "stacked", stacks, {})).check("weights")
    assert [layer.module for layer in check.layers if layer.status == "failed"] == [f"{bank}.1.down_proj"]
    assert len(check.layers) == check.layers_total == 9


def test_a_state_dict_without_its_base_is_not_called_wrong(tmp_path):
    package, base = fixture("nvfp4/wush-nvfp4-perblock.pt"), fixture("nvfp4/base")
    weighbridge.convert(package, tmp_path / "out", "dense", base=base)
    with pytest.raises(weighbridge.WeighbridgeError, match="Name that with --base"):
        compare(tmp_path / "out", package)
    assert compare(tmp_path / "out", package, base=base).passed
    assert "tensor-from-reference" in codes_of(compare(package, base), "info")


def test_zero_points_that_are_all_off_by_one_fail_against_the_original(tmp_path, dense):
    weighbridge.convert(dense, tmp_path / "w4", "humming", scheme="w4a16-g64-asym")
    model = weighbridge.open(tmp_path / "w4")
    zeros = model.weights[DOWN].zeros
    lower = InMemory(zeros.dtype, np.maximum(zeros.read_floats() - 1, 0))
    model.weights[DOWN] = replace(model.weights[DOWN], zeros=lower)
    faulty = with_weights_of(model, tmp_path / "faulty")
    (finding,) = compare(faulty, dense).findings
    assert finding.tensor == DOWN and "wrong zero points" in finding.found


@pytest.mark.parametrize("factor", [0, -1, 2])
def test_a_last_group_with_wrong_scales_does_not_hide_in_a_wide_layer(tmp_path, factor):
    def spoil(arrays):
        arrays[f"{DOWN}.weight"][:, -64:] *= factor

    dense = dense_llama(tmp_path / "dense", inner=2560)
    report = compare(quantized(edited(dense, tmp_path / "spoilt", spoil), tmp_path / "out"), dense)
    (finding,) = report.findings
    assert finding.tensor == DOWN and "columns 2496 to 2559" in finding.found
