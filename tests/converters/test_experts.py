"""Experts in every layout, with transformers' own classes as the judge of what each layout means."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import weighbridge
from scripts import expert_layouts
from scripts.tiny_models import auto_class, logits, model_types, save_tiny_model, tiny_model
from tests.support.checkpoints import save_tensors
from tests.support.fixtures import fixture
from tests.support.meta_models import needs_the_recorded_release
from tests.support.models import relative_error, typical_error
from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import dense_stacks, split_stacks
from weighbridge.inference.experts import is_stacked_bank
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import InMemory, constant
from weighbridge.storage.source import open_source

# One model type for each layout. Qwen3-VL is the one that may be stored either way round.
LAYOUTS = (
    "mixtral nemotron_h gemma4_text granitemoe step3p7 llama4_text aria_text gpt_oss inkling2 qwen3_vl_moe"
)
EXPERTS = r"experts\."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")

    def save(model_type):
        if model_type not in model_types():
            pytest.skip(f"this transformers has no {model_type}")
        folder = root / model_type
        return folder if folder.exists() else save_tiny_model(model_type, folder)

    return save


def real_logits(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    model, info = auto_class(model_type).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return logits(model)


def quantize(source, target, to="compressed-tensors", **options):
    report = weighbridge.convert(source, target, to, **{"scheme": "w8a16-g32", "include": EXPERTS} | options)
    assert report.passed, report.findings
    return report


def codes_of(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize("model_type", LAYOUTS.split())
def test_experts_are_quantized_run_compared_and_restacked(saved, tmp_path, model_type):
    source, w8, dense = saved(model_type), tmp_path / "w8", tmp_path / "dense"
    quantize(source, w8)
    assert not dense_stacks(weighbridge.open(w8))
    assert any(".experts.3." in module for module in weighbridge.open(w8).weights)
    assert weighbridge.verify(w8, source, checks="audit,weights").passed
    assert weighbridge.convert(w8, dense, "dense", dtype="float32").passed
    assert weighbridge.open(dense).tensors.keys() == weighbridge.open(source).tensors.keys()
    wanted = real_logits(dense)
    assert typical_error(wanted, real_logits(source)) < 0.03
    if not any(map(is_stacked_bank, tiny_model(model_type).modules())):
        pytest.skip(f"this transformers runs the experts of {model_type} by code of their own")
    # load_model multiplies by each member alone, so a wrong cut cannot cancel against a wrong join.
    assert relative_error(logits(weighbridge.load_model(w8, dtype="float32", device="cpu")), wanted) < 1e-4


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_stacked_experts_are_calibrated(saved, tmp_path, model_type):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"t{token}" for token in np.random.default_rng(0).integers(3, 512, 2048)))
    report = quantize(saved(model_type), tmp_path / "w4", scheme="w4a16-g32", calibration=text)
    assert report.check("calibration").status == "passed" and "layer-uncalibrated" not in codes_of(report)
    assert sum(f.count for f in report.findings if f.code == "expert-unreached") < 12


def test_halves_in_the_place_of_interleaved_members_fail(saved, tmp_path):
    original = weighbridge.open(saved("gpt_oss"))
    halved = [replace(s, stack=replace(s.stack, interleaved=False)) for s in dense_stacks(original)]
    wrong = save_tensors(tmp_path / "wrong", split_stacks(original, halved).tensors, original.config)
    layers = weighbridge.verify(wrong, saved("gpt_oss"), checks="weights").check("weights").layers
    failed = {layer.module.split(".")[6] for layer in layers if layer.status == "failed"}
    assert failed == {"gate_proj", "up_proj"}


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4_text"])
def test_members_that_stay_fused_in_each_expert_are_compared_and_restacked(saved, tmp_path, model_type):
    original = weighbridge.open(saved(model_type))
    whole = [
        replace(s, stack=replace(s.stack, members=(s.stack.name.split(".")[1],)))
        for s in dense_stacks(original)
    ]
    fused = save_tensors(tmp_path / "fused", split_stacks(original, whole).tensors, original.config)
    assert weighbridge.verify(fused, saved(model_type), checks="weights").fidelity == "exact"
    quantize(fused, tmp_path / "w8")
    assert weighbridge.verify(tmp_path / "w8", saved(model_type), checks="weights").passed
    assert weighbridge.convert(fused, tmp_path / "dense", "dense").passed
    assert torch.equal(real_logits(tmp_path / "dense"), real_logits(saved(model_type)))


def test_qwen3_vl_is_read_either_way_round_and_written_as_published(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 96}
    default = json.loads((save_tiny_model("qwen3_vl_moe", tmp_path / "default") / "config.json").read_text())
    source = save_tiny_model("qwen3_vl_moe", tmp_path / "source", text_config=default["text_config"] | sizes)
    quantize(source, tmp_path / "w8")
    assert weighbridge.convert(tmp_path / "w8", tmp_path / "dense", "dense").passed
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    shapes = [weighbridge.open(folder).tensors[name].shape for folder in (source, tmp_path / "dense")]
    assert shapes == [(4, 192, 128), (4, 128, 192)]
    assert typical_error(real_logits(tmp_path / "dense"), real_logits(source)) < 0.03
    assert weighbridge.verify(tmp_path / "w8", tmp_path / "dense", checks="weights").fidelity == "rounded"


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "molmo2"])
def test_tensors_that_transformers_rearranges_by_the_models_shapes_run(saved, model_type):
    model = weighbridge.load_model(saved(model_type), dtype="float32", device="cpu")
    assert relative_error(logits(model), real_logits(saved(model_type))) < 1e-4


@pytest.mark.parametrize("model_type", ["step3p7", "ergo"])
def test_experts_saved_under_their_names_in_memory_come_back_so(saved, tmp_path, model_type):
    model = auto_class(model_type).from_pretrained(saved(model_type))
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    quantize(tmp_path / "source", tmp_path / "w8")
    assert weighbridge.verify(
        tmp_path / "w8", saved(model_type), checks="weights", layers=r"experts\.\d"
    ).passed
    assert weighbridge.convert(tmp_path / "w8", tmp_path / "dense", "dense").passed
    assert typical_error(real_logits(tmp_path / "dense"), real_logits(saved(model_type))) < 0.03


def test_a_conversion_that_puts_experts_where_no_loader_looks_fails(saved, tmp_path):
    original = weighbridge.open(saved("granitemoe"))
    split = split_stacks(original, dense_stacks(original)).tensors
    moved = {name.replace("block_sparse_moe.experts", "moe.experts"): t for name, t in split.items()}
    report = weighbridge.convert(
        save_tensors(tmp_path / "moved", moved, original.config), tmp_path / "dense", "dense"
    )
    assert not report.passed and "module-missing" in codes_of(report)


def test_a_partly_quantized_bank_is_not_half_stacked(saved, tmp_path):
    quantize(saved("qwen3_vl_moe"), tmp_path / "w8", include=r"experts\.\d+\.down_proj")
    assert not dense_stacks(weighbridge.open(tmp_path / "w8"))


def test_llama4s_dense_experts_are_split_in_compressed_tensors(saved, tmp_path):
    source, w8 = saved("llama4_text"), tmp_path / "w8"
    quantize(source, w8, include=None, exclude=EXPERTS)
    assert typical_error(real_logits(w8), real_logits(source)) < 0.03
    assert weighbridge.audit(w8, runtime="transformers").passed
    stacks = {name: t for name, t in open_source(source).tensors.items() if ".experts." in name}
    others = {name: t for name, t in open_source(w8).tensors.items() if ".experts." not in name}
    stacked = save_tensors(tmp_path / "stacked", others | stacks, open_source(w8).config)
    assert "loader-limit" in codes_of(weighbridge.audit(stacked))


def test_the_audit_compares_the_values_of_experts_in_another_layout(saved, tmp_path):
    original = weighbridge.open(saved("gpt_oss"))
    halved = [replace(s, stack=replace(s.stack, interleaved=False)) for s in dense_stacks(original)]
    wrong = save_tensors(tmp_path / "wrong", split_stacks(original, halved).tensors, original.config)
    assert "tensor-changed" in codes_of(weighbridge.audit(wrong, against=saved("gpt_oss")))


def test_experts_that_no_runtime_would_load_stay_dense_and_are_named(saved, tmp_path):
    report = quantize(saved("gpt_oss"), tmp_path / "w8", "gptq", include=None)
    assert len(dense_stacks(weighbridge.open(tmp_path / "w8"))) == 8
    (named,) = (finding for finding in report.findings if finding.code == "left-dense")
    assert named.count == 8 and "--include" in named.fix and "blocks-left-dense" in codes_of(report)


@pytest.mark.parametrize("model_type", ["granitemoe", "gemma4_text"])
def test_experts_that_a_runtime_loads_are_quantized_by_default(saved, tmp_path, model_type):
    report = quantize(saved(model_type), tmp_path / "w4", scheme="w4a16-g32", include=None)
    assert not dense_stacks(weighbridge.open(tmp_path / "w4")) and "blocks-left-dense" not in codes_of(report)


def test_a_pattern_may_name_the_stack_and_the_other_blocks_stay_stacked(saved, tmp_path):
    quantize(saved("granitemoe"), tmp_path / "w8", include=r"layers\.1\..*(input|output)_linear")
    assert len(weighbridge.open(tmp_path / "w8").weights) == 12
    assert len(dense_stacks(weighbridge.open(tmp_path / "w8"))) == 6


def test_the_stacks_of_an_unknown_model_type_are_never_cut(saved, tmp_path):
    opened = open_source(saved("gpt_oss"))
    source = save_tensors(tmp_path / "source", opened.tensors, opened.config | {"model_type": "novel"})
    report = quantize(source, tmp_path / "w8", include=None)
    assert sum(finding.count for finding in report.findings if finding.code == "left-dense") == 8
    assert not any("experts" in module for module in weighbridge.open(tmp_path / "w8").weights)


@pytest.mark.parametrize(("model_type", "stacks"), [("diffusion_gemma_text", 8), ("novel", 0)])
def test_split_experts_of_a_type_without_parts_are_restacked_or_warned_of(
    saved, tmp_path, model_type, stacks
):
    quantize(saved("gemma4_text"), tmp_path / "w8")
    opened = open_source(tmp_path / "w8")
    source = save_tensors(tmp_path / "source", opened.tensors, opened.config | {"model_type": model_type})
    report = weighbridge.convert(source, tmp_path / "dense", "dense")
    assert report.passed and len(dense_stacks(weighbridge.open(tmp_path / "dense"))) == stacks
    assert any((f.code, f.severity) == ("family-unknown", "warning") for f in report.findings) == (not stacks)


@pytest.mark.parametrize("name", ["modelopt-fp8-gemma4-split", "modelopt-nvfp4-llama4-stacked"])
def test_modelopt_experts_come_out_as_transformers_stores_them(tmp_path, name):
    assert weighbridge.convert(fixture(f"vendor/{name}"), tmp_path / "dense", "dense", dtype="float32").passed
    written = load_file(tmp_path / "dense" / "model.safetensors")
    for tensor, wanted in load_file(fixture(f"vendor/{name}.expected.safetensors")).items():
        torch.testing.assert_close(written[tensor], wanted, rtol=1e-6, atol=0)
    _, info = auto_class("llama").from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert not info["missing_keys"]


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("mlp.experts.gate_up_proj", "F8_E4M3", (2, 64, 32)),
        ("mlp.w13.blocks", "U8", (2, 64, 2, 16)),
        ("attn.kernel", "I8", (64, 64)),
        ("attn.packed", "U8", (4096,)),
        ("mlp.experts.w13_packed", "I32", (2, 64, 8)),
    ],
)
def test_codes_never_pass_as_dense_whatever_their_name(tmp_path, name, dtype, shape):
    mask = {"layers.0.attn.bias": constant("U8", (1, 1, 32, 32), 1)}
    assert weighbridge.open(save_tensors(tmp_path / "sound", mask, {})).tensors.keys() == mask.keys()
    source = save_tensors(tmp_path / "source", mask | {f"layers.0.{name}": constant(dtype, shape, 1)}, {})
    with pytest.raises(weighbridge.CheckpointError, match=name):
        weighbridge.convert(source, tmp_path / "dense", "dense")


@pytest.mark.parametrize("seed", range(12))
def test_joining_the_members_of_a_stack_gives_the_stack(seed):
    rng = np.random.default_rng(seed)
    experts, rows, columns, count = rng.integers(1, (4, 9, 9, 3))
    stack = Stack("stack", ("a", "b")[:count], *map(bool, rng.integers(2, size=2)))
    values = rng.normal(size=(experts, count * rows, columns)).astype(np.float32)
    stacked = InMemory("F32", values.transpose(0, 2, 1) if stack.transposed else values)
    members = [[stack.member(stack.expert(stacked, e), m) for m in range(count)] for e in range(experts)]
    last = values[-1, count - 1 :: count] if stack.interleaved else values[-1, -rows:]
    assert np.array_equal(members[-1][-1].read(), last)
    start, stop = sorted(rng.integers(0, stacked.size, 2))
    flat = stack.join(members).reshape(stacked.size)
    assert np.array_equal(flat.read_rows(start, stop), stacked.read().reshape(-1)[start:stop])


@pytest.mark.parametrize("shape", [(2, 2048, 4096), (2, 2048 * 4096), (1, 2, 2048, 4096)])
def test_memory_does_not_grow_with_a_tensors_shape(tmp_path, shape):
    small = save_tensors(tmp_path / "small", {"stack": constant("BF16", (256, 256), 0.3)}, {})
    weighbridge.convert(small, tmp_path / "warm", "dense", dtype="float16")
    source = save_tensors(tmp_path / "source", {"stack": constant("BF16", shape, 0.3)}, {})
    tracemalloc.start()
    try:
        assert weighbridge.convert(source, tmp_path / "half", "dense", dtype="float16", workers=1).passed
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@needs_the_recorded_release
def test_the_table_of_layouts_is_what_transformers_does():
    rows = json.loads(expert_layouts.TABLE.read_text())
    for row in rows:
        listed = [name for name in row.pop("model_types") if name in model_types()]
        for model_type in {*listed[:2], *listed[-2:]}:
            assert expert_layouts.layout_of(expert_layouts.on_meta(model_type)) == row, model_type
            assert expert_layout({"model_type": model_type}).is_known
