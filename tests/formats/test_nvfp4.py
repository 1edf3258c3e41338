from dataclasses import replace

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.adapters import (
    K_PROJ,
    assert_decodes_as_expected,
    assert_same_bytes,
    assert_same_weights,
    checkpoint_of,
    dense_model,
    edit_tensors,
    fault_code,
    note_codes,
    objection,
    open_alone,
    open_headers,
    relative_error,
    stored_tensors,
    write,
)
from tests.support.fixtures import base_of, find, fixture
from tests.support.weights import random_weight
from weighbridge.formats.adapter import Target
from weighbridge.formats.nvfp4.adapter import ADAPTER
from weighbridge.ir.scheme import FP4, MXFP4_ACTIVATIONS, NVFP4_ACTIVATIONS, Scheme, TransformKind
from weighbridge.ir.weight import Factor, StaticScale

FIXTURES = find("nvfp4/wush-*.pt") + [path.parent for path in find("nvfp4/wush-*/config.json")]
VARIANTS = "nvfp4/wush-variants.pt"
NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor", activations=NVFP4_ACTIVATIONS)
MXFP4 = Scheme(FP4, 1, 32, "F8_E8M0")
FOLDER, FILE = Target("BF16"), Target("BF16", single_file=True)


@pytest.fixture
def base(tmp_path):
    """A model with biases, for the two records of the variants."""
    checkpoint, tensors = (
        weighbridge.open(fixture(VARIANTS)),
        {"model.norm.weight": torch.ones(128).bfloat16()},
    )
    for module in checkpoint.weights:
        tensors[f"{module}.weight"] = torch.from_numpy(checkpoint.dequantize(module)).bfloat16().contiguous()
        tensors[f"{module}.bias"] = torch.ones(64).bfloat16()
    return dense_model(tmp_path / "base", tensors, attention_bias=True)


def edited(folder, **changes):
    records = torch.load(fixture(VARIANTS), weights_only=True)
    records[K_PROJ] |= changes
    torch.save(records, folder / "edited.pt")
    return folder / "edited.pt"


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_fixture_decodes_to_its_expected_values(path, monkeypatch):
    checkpoint = weighbridge.open(path)
    assert_decodes_as_expected(path, checkpoint, exactly="identity" in path.name)
    kinds = {"identity": None, "variants": None, "perblock": "per-block"}
    transform = checkpoint.weights[K_PROJ].scheme.input_transform
    assert (transform and transform.name) == kinds.get(path.stem.rpartition("-")[2], "hadamard")
    assert checkpoint.weights[K_PROJ].input_scale.assumed == (path.suffix == ".pt")
    assert open_headers(path, monkeypatch).weights.keys() == checkpoint.weights.keys()


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("wush-nvfp4-identity.pt", "modelopt"),
        ("wush-nvfp4-identity.pt", "compressed-tensors"),
        ("wush-nvfp4-hadamard.pt", "compressed-tensors"),
        ("wush-nvfp4-calibrated", "compressed-tensors"),
        # Only WUSH's own other form holds a transform for each block, or its rule for MXFP4 activations.
        ("wush-nvfp4-perblock.pt", "nvfp4"),
        ("wush-mxfp4-identity.pt", "nvfp4"),
        ("wush-mxfp4-hadamard.pt", "nvfp4"),
        ("wush-mxfp4-perblock.pt", "nvfp4"),
    ],
)
def test_trip_through_another_format_returns_the_same_bytes(name, other, tmp_path):
    path = fixture(f"nvfp4/{name}")
    weighbridge.convert(path, tmp_path / "other", to=other, base=base_of(path))
    weighbridge.convert(tmp_path / "other", tmp_path / name, to="nvfp4")
    assert_same_bytes(stored_tensors(tmp_path / name), stored_tensors(path))


def test_the_dict_becomes_the_folder_that_wush_saved(tmp_path):
    path = fixture("nvfp4/wush-mxfp4-perblock.pt")
    weighbridge.convert(path, tmp_path / "out", to="nvfp4", base=base_of(path))
    assert_same_bytes(stored_tensors(tmp_path / "out"), stored_tensors(path.with_suffix("")))


@pytest.mark.parametrize("name", ["out", "out.pt"])
@pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=str)
@pytest.mark.parametrize(
    "kind",
    [None, ("hadamard", 16), ("hadamard", 8), ("shared", 4), ("per-block", 16), ("diagonal", 1)],
    ids=str,
)
def test_random_weights_read_back_as_they_were_settled(name, scheme, kind, tmp_path):
    scheme = replace(scheme, input_transform=kind and TransformKind(*kind))
    source = random_weight(scheme, (10, 96), name=K_PROJ)
    settled, _ = ADAPTER.settle(source, FILE if name == "out.pt" else FOLDER)
    write("nvfp4", checkpoint_of(settled), tmp_path / name)
    result = weighbridge.open(tmp_path / name)
    assert result.weights[K_PROJ].scheme == settled.scheme
    assert result.weights[K_PROJ].input_scale.scale.multipliers() == settled.input_scale.scale.multipliers()
    assert relative_error(result.dequantize(K_PROJ), checkpoint_of(source).dequantize(K_PROJ)) < 1e-12


@pytest.mark.parametrize(
    ("global_scale", "input_scale", "target", "loss"),
    [
        (0.1, StaticScale(Factor.of(0.02)), FOLDER, None),
        (0.1, StaticScale(Factor.of(0.02)), FILE, "calibrated"),
        (0.1, StaticScale(Factor.of(0.1)), FILE, None),
        (0.2, StaticScale(Factor.of(0.1), assumed=True), FILE, None),
        (1e-4, StaticScale(Factor.of(0.1), assumed=True), FILE, "clips"),
    ],
)
def test_only_the_folder_holds_an_activation_scale(global_scale, input_scale, target, loss):
    weight = replace(
        random_weight(NVFP4, (4, 32)), global_scale=Factor.of(global_scale), input_scale=input_scale
    )
    found = ADAPTER.settle(weight, target)[1]
    assert found is None if loss is None else loss in found


def test_the_base_supplies_the_rest_and_restored_biases_are_reported(base):
    checkpoint = weighbridge.open(fixture(VARIANTS), base=base)
    assert checkpoint.config["attention_bias"]
    assert set(checkpoint.side_files) == {"tokenizer.json"}
    assert set(checkpoint.tensors) == {
        "model.norm.weight",
        *(f"{module}.bias" for module in checkpoint.weights),
    }
    assert checkpoint.tensors[f"{K_PROJ}.bias"].read_floats().all()
    assert checkpoint.altered.keys() == checkpoint.weights.keys()
    assert note_codes(checkpoint) == {"bias-restored", "activation-scale-assumed"}


def test_the_bias_free_model(base):
    checkpoint = weighbridge.open(fixture(VARIANTS), base=base, base_biases=False)
    assert not checkpoint.tensors[f"{K_PROJ}.bias"].read_floats().any()
    assert not checkpoint.altered
    assert "bias-dropped" in note_codes(checkpoint)


def test_a_folder_gets_its_biases_only_from_a_named_base(base, tmp_path):
    source = weighbridge.open(fixture(VARIANTS))
    write("nvfp4", replace(source, config=weighbridge.open(base).config), tmp_path / "out")
    assert note_codes(weighbridge.open(tmp_path / "out")) == {"bias-dropped"}
    restored = weighbridge.open(tmp_path / "out", base=base)
    assert restored.tensors.keys() == {f"{module}.bias" for module in source.weights}
    assert_same_weights(restored, source)


def test_without_a_base_the_lack_is_reported():
    assert "base-missing" in note_codes(weighbridge.open(fixture(VARIANTS)))


def test_wrong_base(base):
    name = f"{K_PROJ}.weight"
    edit_tensors(base, lambda tensors: tensors.update({name: tensors[name].flip(1)}))
    assert "base-disagrees" in note_codes(weighbridge.open(fixture(VARIANTS), base=base))
    edit_tensors(base, lambda tensors: tensors.update({name: tensors[name][:32]}))
    assert fault_code(fixture(VARIANTS), base=base) == "base-mismatch"
    edit_tensors(base, lambda tensors: tensors.pop(name))
    assert fault_code(fixture(VARIANTS), base=base) == "base-mismatch"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"global_scale": None}, "config-invalid"),
        ({"global_scale": float("nan")}, "config-invalid"),
        ({"transform": "hadamard"}, "config-invalid"),
        ({"transform": torch.ones(4, 16, 16)}, "tensor-shape"),
        ({"e2m1": None}, "tensor-missing"),
        ({"scale_quant": torch.ones(64, 8, dtype=torch.uint8)}, "tensor-dtype"),
        ({"scale_quant": torch.ones(64, 8).to(torch.float8_e8m0fnu)}, "tensor-shape"),
    ],
)
def test_damaged_record(changes, code, tmp_path):
    checkpoint = open_alone(edited(tmp_path, **changes), faults := [])
    assert [fault.code for fault in faults] == [code]
    assert len(checkpoint.weights) == 1


def test_unknown_field_is_refused_by_name(tmp_path):
    with pytest.raises(weighbridge.UnsupportedError, match="outliers"):
        weighbridge.open(edited(tmp_path, outliers=torch.ones(3)))


def test_hadamard_gain_is_that_of_the_stored_matrix():
    assert [ADAPTER.hadamard_gain(size, FOLDER) for size in (16, 32)] == [0.25, 0.1767578125]
    assert ADAPTER.hadamard_gain(32, Target("F32")) == np.float32(32**-0.5)


def test_objections():
    assert "only NVFP4 and MXFP4" in objection("nvfp4", replace(NVFP4, scale_dtype="BF16"))
    assert "32 together" in objection("nvfp4", replace(NVFP4, input_transform=TransformKind("hadamard", 32)))
    assert "do not divide" in objection("nvfp4", MXFP4, columns=48)
    assert "own rule" in ADAPTER.activation_objection(replace(MXFP4, activations=MXFP4_ACTIVATIONS))
