"""Mixed models, stacked experts, the algorithms that are only read, and the kinds of KV cache."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.adapters import (
    K_PROJ,
    assert_same_bytes,
    assert_same_weights,
    dense_model,
    edit_json,
    edit_settings,
    edit_tensors,
    fault_code,
    relative_error,
    stored_tensors,
    write,
)
from tests.support.checkpoints import codes_of, dense_llama
from tests.support.fixtures import fixture, writable_copy

MIXED, GPT_OSS = "vendor/modelopt-mixed-moe", "variants/modelopt-gpt-oss-mixed"
BANK, ATTENTION = "model.layers.0.mlp.experts", "model.layers.0.self_attn"


@pytest.fixture
def folder(tmp_path):
    return writable_copy(MIXED, tmp_path)


def layers_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quantized_layers"]


def one_module(folder, tensors, **settings):
    named = {f"{K_PROJ}.{part}": tensor for part, tensor in tensors.items()}
    section = {"quant_method": "modelopt", **settings}
    return weighbridge.open(dense_model(folder, named, quantization_config=section))


@pytest.mark.parametrize("name", [MIXED, GPT_OSS])
def test_a_trip_through_compressed_tensors_returns_the_exports_bytes(name, tmp_path):
    weighbridge.convert(fixture(name), tmp_path / "other", "compressed-tensors")
    weighbridge.convert(tmp_path / "other", tmp_path / "back", "modelopt")
    assert_same_bytes(stored_tensors(tmp_path / "back"), stored_tensors(fixture(name)))
    assert layers_of(fixture(name)).items() <= layers_of(tmp_path / "back").items()


@pytest.mark.parametrize("is_whole", [True, False])
def test_llama4_is_stacked_only_with_its_wrapper(is_whole, tmp_path):
    folder = writable_copy("vendor/modelopt-nvfp4-llama4-stacked", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    if is_whole:
        section = config.pop("quantization_config")
        config = {"model_type": "llama4", "text_config": config, "quantization_config": section}
    checkpoint = replace(weighbridge.open(folder), config=config)
    written = write("modelopt", checkpoint, tmp_path / "out").tensors
    assert (written.keys() == stored_tensors(folder).keys()) == is_whole
    assert_same_weights(weighbridge.open(tmp_path / "out"), checkpoint)


def test_a_hybrid_keeps_native_fp8_where_it_lists_nothing(folder):
    def to_native(tensors):
        for module in [module for module in layers_of(folder) if module != BANK]:
            tensors[f"{module}.weight_scale_inv"] = tensors.pop(f"{module}.weight_scale").reshape(1, 1)
            del tensors[f"{module}.input_scale"]

    edit_tensors(folder, to_native)
    edit_settings(folder, quantized_layers={BANK: layers_of(folder)[BANK]})
    native = {"weight_block_size": [128, 128], "moe_quant_algo": "NVFP4", "activation_scheme": "dynamic"}
    edit_json(folder / "config.json", quant_method="fp8", ignore=["*self_attn*"], **native)
    checkpoint = weighbridge.open(folder)
    assert not checkpoint.notes
    assert_same_weights(checkpoint, weighbridge.open(fixture(MIXED)))


def test_new_codes_for_gpt_oss_fit_one_stack(tmp_path):
    weighbridge.convert(fixture(GPT_OSS), tmp_path / "dense", "dense")
    report = weighbridge.convert(
        tmp_path / "dense", tmp_path / "out", "modelopt", scheme="nvfp4", include="experts"
    )
    written, exported = (
        {name: tensor.shape for name, tensor in stored_tensors(path).items() if BANK in name}
        for path in (tmp_path / "out", fixture(GPT_OSS))
    )
    assert report.passed and written == exported


def test_mx_groups_run_along_the_outputs_of_a_transposed_stack():
    """Both are exports of one model."""
    ours, theirs = (weighbridge.open(fixture(name)) for name in ("variants/modelopt-gpt-oss-mxfp4", GPT_OSS))
    for module in theirs.weights:
        assert relative_error(ours.dequantize(module), theirs.dequantize(module)) < 0.17, module


def test_each_expert_may_be_listed(folder):
    layers = layers_of(folder)
    entry = layers.pop(BANK)
    layers |= {module: entry for module in weighbridge.open(folder).weights if BANK in module}
    edit_settings(folder, quantized_layers=layers)
    assert_same_weights(weighbridge.open(folder), weighbridge.open(fixture(MIXED)))


def test_a_module_without_an_algorithm_is_never_guessed(folder):
    edit_settings(folder, quantized_layers={BANK: layers_of(folder)[BANK]})
    assert fault_code(folder) == "module-untargeted"


def test_the_two_lists_disagree(folder):
    edit_json(folder / "hf_quant_config.json", quantized_layers={BANK: {"quant_algo": "FP8"}})
    assert fault_code(folder) == "config-conflict"


def test_a_cache_without_scales_has_scales_of_one(folder, tmp_path):
    edit_tensors(folder, lambda tensors: [tensors.pop(f"{ATTENTION}.{s}_proj.{s}_scale") for s in "kv"])
    assert weighbridge.convert(folder, tmp_path / "out", "compressed-tensors").passed
    assert [stored_tensors(tmp_path / "out")[f"{ATTENTION}.{s}_scale"].item() for s in "kv"] == [1, 1]


def test_half_a_pair_of_cache_scales_is_a_fault(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(f"{ATTENTION}.k_proj.k_scale"))
    assert not weighbridge.audit(folder).passed


def test_an_nvfp4_cache_stays_in_modelopt_and_goes_nowhere_else(folder, tmp_path):
    edit_json(folder / "config.json", kv_cache_scheme="NVFP4")
    edit_json(folder / "hf_quant_config.json", kv_cache_quant_algo="NVFP4")
    assert weighbridge.convert(folder, tmp_path / "same", "modelopt").fidelity == "exact"
    assert weighbridge.open(tmp_path / "same").kv_cache.native == weighbridge.open(folder).kv_cache.native
    with pytest.raises(weighbridge.RefusedError, match="KV cache"):
        weighbridge.convert(folder, tmp_path / "other", "compressed-tensors")


def test_an_export_with_only_a_cache(tmp_path):
    tensors = {"weight": torch.ones(8, 16), "k_scale": torch.tensor(0.5)}
    checkpoint = one_module(tmp_path / "in", tensors, kv_cache_scheme={"num_bits": 8, "type": "float"})
    assert not checkpoint.weights and not checkpoint.notes
    assert list(checkpoint.kv_cache.tensors) == [f"{ATTENTION}.k_scale"]


@pytest.mark.parametrize("algorithm", ["W8A16", "W8A8_SQ_PER_CHANNEL", "INT8_PB_WO"])
def test_int8(algorithm, tmp_path):
    codes, factors = torch.arange(-128, 128, dtype=torch.int8).reshape(4, 64), torch.linspace(1, 2, 64)
    scales = torch.rand(4, 2) if algorithm == "INT8_PB_WO" else torch.rand(4)
    tensors = {"weight": codes, "weight_scale": scales}
    wanted = codes.double() * scales.reshape(4, -1).repeat_interleave(256 // scales.numel(), 1)
    if "SQ" in algorithm:
        tensors |= {"pre_quant_scale": factors, "input_scale": torch.tensor(0.1)}
        wanted *= factors
    checkpoint = one_module(tmp_path / "in", tensors, quant_algo=algorithm, group_size=32)
    np.testing.assert_allclose(checkpoint.dequantize(K_PROJ), wanted, rtol=1e-12)


def test_the_second_scale_of_w4a8_awq_is_no_factor(tmp_path):
    tensors = {"weight": torch.full((1, 8), 0x7E, dtype=torch.uint8), "weight_scale": torch.ones(2, 1)}
    tensors |= {"weight_scale_2": torch.tensor(3.0), "input_scale": torch.tensor(0.1)}
    checkpoint = one_module(tmp_path / "in", tensors, quant_algo="W4A8_AWQ", group_size=8)
    assert checkpoint.dequantize(K_PROJ).tolist() == [[-2] * 8, [7] * 8]


def test_the_low_rank_branch_sees_the_scaled_inputs(tmp_path):
    factors, left, right = torch.linspace(1, 2, 16), torch.rand(4, 2), torch.rand(2, 16)
    tensors = {
        "weight": torch.full((4, 8), 0x22, dtype=torch.uint8),
        "weight_scale": torch.ones(4, 1).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.5),
        "input_scale": torch.tensor(0.1),
        "pre_quant_scale": factors,
        "svdquant_lora_a": right,
        "svdquant_lora_b": left,
    }
    checkpoint = one_module(tmp_path / "in", tensors, quant_algo="NVFP4_SVD")
    np.testing.assert_allclose(checkpoint.dequantize(K_PROJ), (0.5 + left @ right) * factors, rtol=1e-6)


def test_a_dense_layer_among_fused_ones_is_a_warning_unless_a_server_must_load_it(tmp_path):
    base, options = dense_llama(tmp_path / "base"), {"scheme": "nvfp4a16", "exclude": "q_proj"}
    report = weighbridge.convert(base, tmp_path / "out", "modelopt", **options)
    assert report.passed and "fused-scheme-mismatch" in codes_of(report, "warning")
    assert weighbridge.convert(tmp_path / "out", tmp_path / "again", "modelopt").fidelity == "exact"
    with pytest.raises(weighbridge.RefusedError):
        weighbridge.convert(tmp_path / "out", tmp_path / "served", "modelopt", runtime="vllm")
