from dataclasses import replace

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.adapters import (
    assert_decodes_as_expected,
    assert_same_bytes,
    checkpoint_of,
    dense_model,
    fault_code,
    note_codes,
    objection,
    open_alone,
    open_headers,
    relative_error,
    write,
)
from tests.support.fixtures import base_of, find
from weighbridge.formats.adapter import Target
from weighbridge.formats.rotorquant.adapter import ADAPTER
from weighbridge.ir.rotor import rotor
from weighbridge.ir.scheme import CODEBOOK3, WHOLE, Scheme, TransformKind, integer

UP, EMBEDDING, HEAD = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
GAUSSIAN_LEVELS = np.array([-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152], np.float16)
SCHEME = Scheme(CODEBOOK3, 1, 128, "F16", centered=True)


def pack(name, values, block=64, flat=False, code_bits=(0, 1, 2), bitorder="little", shift=0.0):
    """A record and the weight that it stands for, from the format's formulas alone."""
    matrix = rotor(name, 1337, 1.0).matrices()[0]
    rows = values.double().numpy().reshape(1 if flat else len(values), -1)
    count, size = rows.shape
    rotated = (np.pad(rows, ((0, 0), (0, -size % 3))).reshape(-1, 3) @ matrix.T).reshape(count, -1)
    blocks = np.pad(rotated, ((0, 0), (0, -rotated.shape[1] % block))).reshape(-1, block)
    centers = (blocks.mean(1) + shift).astype(np.float16)
    scales = (blocks.std(1) + 1e-6).astype(np.float16)
    codes = np.abs(((blocks - centers[:, None]) / scales[:, None])[..., None] - GAUSSIAN_LEVELS).argmin(-1)
    stream = np.packbits((codes[..., None] >> np.array(code_bits)) & 1, bitorder=bitorder)
    arrays = {"packed_indices": stream, "codebook": GAUSSIAN_LEVELS, "scales": scales, "centers": centers}
    record = {key: torch.tensor(array) for key, array in arrays.items()} | {
        "lowrank_A": None,
        "lowrank_B": None,
    }
    if not flat:
        sizes = {"row_size": size, "row_rot_size": rotated.shape[1], "row_padded_size": blocks.size // count}
        record |= {"n_rows": count, **sizes}
    stored = (GAUSSIAN_LEVELS[codes].astype(float) * scales[:, None] + centers[:, None]).reshape(count, -1)
    decoded = (stored[:, : rotated.shape[1]].reshape(-1, 3) @ matrix).reshape(count, -1)[:, :size]
    return record, decoded.reshape(values.shape)


class Packer:
    """A small base model with a tied head, and packages made from it."""

    def __init__(self, folder):
        generator = torch.Generator().manual_seed(0)
        self.tensors = {
            name: torch.randn(37, 200, generator=generator).bfloat16() for name in (UP, EMBEDDING)
        }
        self.base = dense_model(folder / "base", self.tensors, tie_word_embeddings=True)
        self.path, self.expected = folder / "package.pt", {}

    def save(self, names=(UP,), record=None, settings=None, passthrough=None, **options):
        quantized = {}
        for name in names:
            quantized[name], self.expected[name] = pack(name, self.tensors[name], **options)
            quantized[name] |= record or {}
        plain = {name: tensor for name, tensor in self.tensors.items() if name not in names} | (
            passthrough or {}
        )
        package = {"model_id": str(self.base), "bits": 3, "block_size": options.get("block", 64)}
        torch.save(package | {"quantized": quantized, "passthrough": plain} | (settings or {}), self.path)
        return self.path

    def error(self, checkpoint, name=UP):
        return relative_error(checkpoint.dequantize(name.removesuffix(".weight")), self.expected[name])


@pytest.fixture
def packer(tmp_path):
    return Packer(tmp_path)


def assert_same_packages(found, wanted):
    found, wanted = (torch.load(path, weights_only=True) for path in (found, wanted))
    assert found["quantized"].keys() == wanted["quantized"].keys()
    for name, record in wanted["quantized"].items():
        assert_same_bytes(found["quantized"][name], record)
    assert_same_bytes(found["passthrough"], wanted["passthrough"])
    return (
        {key: value for key, value in side.items() if not isinstance(value, dict)} for side in (found, wanted)
    )


def test_the_rotor_of_a_known_name():
    known = [
        [0.985012040, 0.106636566, -0.135572581],
        [-0.140906038, 0.950803801, -0.275894219],
        [0.099482514, 0.290862123, 0.951578927],
    ]
    found = rotor("model.layers.0.mlp.gate_proj.weight", 1337, 1.0).matrices()[0]
    assert np.abs(found - known).max() < 1e-9


@pytest.mark.parametrize("path", find("rotorquant/*.pt"), ids=lambda path: path.name)
def test_fixture_decodes_and_is_written_back_as_it_was(path, tmp_path):
    checkpoint = weighbridge.open(path, base=base_of(path))
    assert_decodes_as_expected(path, checkpoint)
    assert not checkpoint.notes
    write("rotorquant", checkpoint, tmp_path / "out.pt")
    found, wanted = assert_same_packages(tmp_path / "out.pt", path)
    assert found == wanted


@pytest.mark.parametrize("block", [64, 128, 20, 7])
def test_rows_need_not_begin_on_a_byte(packer, block, tmp_path):
    path = packer.save(block=block, passthrough={HEAD: packer.tensors[EMBEDDING]})
    checkpoint = weighbridge.open(path)
    assert packer.error(checkpoint) < 1e-12
    assert np.array_equal(
        checkpoint.weights[UP[:-7]].codes.tensor.read_rows(11, 30),
        checkpoint.weights[UP[:-7]].codes.tensor.read()[11:30],
    )
    write("rotorquant", checkpoint, tmp_path / "out.pt")
    assert_same_packages(tmp_path / "out.pt", path)


def test_the_base_defaults_to_the_model_id(packer, monkeypatch):
    checkpoint = weighbridge.open(packer.save())
    assert (checkpoint.base.root, set(checkpoint.side_files)) == (packer.base, {"tokenizer.json"})
    assert not checkpoint.notes
    assert note_codes(open_alone(packer.path)) == {"base-missing"}
    assert open_headers(packer.path, monkeypatch, packer.base).weights.keys() == checkpoint.weights.keys()


def test_a_head_that_shares_the_embeddings_storage_stays_tied(packer):
    checkpoint = weighbridge.open(packer.save(passthrough={HEAD: packer.tensors[EMBEDDING]}))
    assert HEAD in checkpoint.left_out
    assert HEAD not in checkpoint.tensors
    assert checkpoint.config["tie_word_embeddings"]


@pytest.mark.parametrize("has_head", [False, True])
def test_a_quantized_embedding_is_untied_from_a_head_that_differs(packer, has_head):
    head = {HEAD: packer.tensors[EMBEDDING]} if has_head else None
    checkpoint = weighbridge.open(packer.save((UP, EMBEDDING), passthrough=head))
    assert packer.error(checkpoint, EMBEDDING) < 1e-12
    assert checkpoint.config["tie_word_embeddings"] != has_head
    assert note_codes(checkpoint) == ({"head-untied"} if has_head else set())


def test_a_lacking_tensor_comes_from_the_base_with_a_warning(packer):
    checkpoint = weighbridge.open(packer.save(settings={"passthrough": {}}))
    assert (set(checkpoint.tensors), note_codes(checkpoint)) == ({EMBEDDING}, {"tensor-from-base"})


@pytest.mark.parametrize("block", [64, 20])
def test_flat_record_is_inferred_from_a_known_shape(packer, block):
    left, right = torch.randn(37, 2).half(), torch.randn(2, 200).half()
    checkpoint = weighbridge.open(
        packer.save(record={"lowrank_A": left, "lowrank_B": right}, flat=True, block=block)
    )
    wanted = packer.expected[UP] + (left.double() @ right.double()).numpy()
    assert (checkpoint.derived, note_codes(checkpoint)) == ({UP}, {"layout-inferred"})
    for start, stop in ((0, 37), (5, 6), (17, 37)):
        assert relative_error(checkpoint.tensors[UP].read_rows(start, stop), wanted[start:stop]) < 1e-6


def test_flat_record_needs_a_shape_that_fits_its_counts(packer):
    with pytest.raises(weighbridge.UnsupportedError, match="does not say its shape"):
        open_alone(packer.save(flat=True))
    assert packer.error(open_alone(packer.save(record={"shape": (37, 200)}, flat=True))) < 1e-6
    assert fault_code(packer.save(record={"shape": (36, 200)}, flat=True)) == "tensor-shape"


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("code_bits", "bitorder"), [((2, 1, 0), "big"), ((0, 1, 2), "big"), ((2, 1, 0), "little")]
)
def test_another_bit_order_is_refused(packer, code_bits, bitorder, flat):
    assert (
        fault_code(packer.save(code_bits=code_bits, bitorder=bitorder, flat=flat)) == "rotorquant-bit-order"
    )


def test_blocks_that_are_not_centred_are_no_sign_of_another_order(packer):
    assert packer.error(weighbridge.open(packer.save(shift=0.5))) < 1e-12


def test_wrong_seed_shows_against_the_base(packer):
    assert note_codes(weighbridge.open(packer.save(settings={"seed": 1}))) == {"base-disagrees"}


@pytest.mark.parametrize("place", ["record", "settings"])
def test_unknown_tensors_are_refused_by_name(packer, place):
    with pytest.raises(weighbridge.UnsupportedError, match="outliers"):
        weighbridge.open(packer.save(**{place: {"outliers": {"values": [torch.ones(2)]}}}))
    harmless = {"outliers": None, "comment": "text", "indices": torch.ones(0)}
    assert packer.error(weighbridge.open(packer.save(**{place: harmless}))) < 1e-12


def test_other_widths_are_refused(packer):
    with pytest.raises(weighbridge.UnsupportedError, match="4 bits"):
        weighbridge.open(packer.save(settings={"bits": 4}))


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ({"record": {"row_padded_size": 320}}, "config-invalid"),
        ({"record": {"seed": 1}}, "config-invalid"),
        ({"record": {"n_rows": 36}}, "tensor-shape"),
        ({"record": {"codebook": torch.ones(7)}}, "tensor-shape"),
        ({"record": {"centers": None}}, "tensor-missing"),
        ({"record": {"lowrank_A": torch.ones(37, 2)}}, "tensor-missing"),
        ({"record": {"lowrank_A": torch.ones(37, 2), "lowrank_B": torch.ones(200, 2)}}, "tensor-shape"),
        ({"settings": {"block_size": 128}}, "tensor-shape"),
        ({"settings": {"rowwise": False}}, "config-invalid"),
        ({"passthrough": {UP: torch.ones(37, 200)}}, "tensor-duplicated"),
    ],
)
def test_damaged_record(packer, damage, code):
    checkpoint = open_alone(packer.save(**damage), faults := [])
    assert ([fault.code for fault in faults], checkpoint.weights) == ([code], {})


def test_a_package_must_name_its_model():
    with pytest.raises(weighbridge.RefusedError, match="--model-id"):
        ADAPTER.write(checkpoint_of(), Target("BF16", single_file=True))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"element": integer(4)}, "codebook"),
        ({"cell_columns": WHOLE}, "block size"),
        ({"scale_dtype": "BF16"}, "float16"),
        ({"input_transform": TransformKind("hadamard", 16)}, "its own rotor"),
        ({"reordered": True}, "g_idx"),
    ],
)
def test_objections(changes, reason):
    assert reason in objection("rotorquant", replace(SCHEME, **changes))
