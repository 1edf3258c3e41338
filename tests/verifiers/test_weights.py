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
from tests.support.fixtures import fixture
from tests.support.weights import pack, random_weight
from weighbridge.converters.schemes import NVFP4
from weighbridge.ir.reference import unpack_reference
from weighbridge.ir.scheme import FP8, FP8_STATIC, WHOLE, Scheme
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor, StaticScale


def compare(path, reference, **options):
    return weighbridge.verify(path, reference, checks="weights", **options)


def edited(source, folder, change):
    model = weighbridge.open(source)
    arrays = {name: tensor.read_floats().copy() for name, tensor in model.tensors.items()}
    change(arrays)
    return save_tensors(
        folder, {name: InMemory("BF16", values) for name, values in arrays.items()}, model.config
    )


@pytest.fixture
def dense(tmp_path):
    return dense_llama(tmp_path / "dense")


def quantized(source, folder):
    assert weighbridge.convert(source, folder, "compressed-tensors", scheme="w4a16-g64").passed
    return folder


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


def rescale(arrays):
    """As AWQ does: from a norm into q, k and v, and from v into o."""
    into_qkv, into_o = np.exp(np.random.default_rng(1).normal(0, 0.7, (2, 128)))
    arrays["model.layers.0.input_layernorm.weight"] /= into_qkv
    for module in QKV:
        arrays[f"{module}.weight"] *= into_qkv
    arrays[f"{QKV[2]}.weight"] /= into_o[:, None]
    arrays["model.layers.0.self_attn.o_proj.weight"] *= into_o


def test_a_rescaled_model_is_sent_to_the_model_check(tmp_path, dense):
    report = compare(quantized(edited(dense, tmp_path / "scaled", rescale), tmp_path / "w4"), dense)
    assert report.passed
    assert [(f.code, f.fix) for f in report.findings] == [
        ("weights-rescaled", "Use --checks model for this checkpoint.")
    ]
    assert {layer.status for layer in report.check("weights").layers if layer.module in QKV} == {"skipped"}


def test_rescaling_excuses_neither_a_wrong_norm_nor_a_wrong_layer(tmp_path, dense):
    def spoil(arrays):
        rescale(arrays)
        arrays["model.layers.0.post_attention_layernorm.weight"] *= np.linspace(0.5, 2, 128)
        arrays[f"{DOWN}.weight"] = arrays[f"{DOWN}.weight"][::-1]

    report = compare(quantized(edited(dense, tmp_path / "scaled", spoil), tmp_path / "w4"), dense)
    failed = {layer.module for layer in report.check("weights").layers if layer.status == "failed"}
    assert failed == {DOWN, "model.layers.0.post_attention_layernorm.weight"}


def test_a_real_awq_export_raises_no_false_alarm():
    report = compare(fixture("nvfp4/modelopt-nvfp4-awq"), fixture("nvfp4/base"))
    assert report.passed and "weights-rescaled" in codes_of(report, "warning")
