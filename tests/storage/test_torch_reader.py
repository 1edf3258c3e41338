import mmap
import os
import pickle
import re
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch.utils import serialization

from weighbridge import CheckpointError, UnsupportedError, WeighbridgeError
from weighbridge.ir.dtypes import as_bytes
from weighbridge.storage.containers import strided, torch_reader
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.containers.torch_reader import read_torch_file
from weighbridge.storage.containers.torch_types import TORCH_DTYPES


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / "file.pt", **options)
        return tmp_path / "file.pt"

    return save


def repacked(path, compression=zipfile.ZIP_STORED, change=lambda members: None):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def code_of(path):
    with pytest.raises(CheckpointError) as caught:
        read_torch_file(path)
    assert caught.value.finding.file == str(path)
    return caught.value.finding.code


def test_every_dtype_becomes_a_range_of_the_file(saved):
    raw = {name: torch.randint(0, 2, (3, 16), dtype=torch.uint8) for name in TORCH_DTYPES}
    content = read_torch_file(
        saved({name: raw[name].view(getattr(torch, TORCH_DTYPES[name])) for name in raw})
    )
    for name, tensor in content.items():
        assert isinstance(tensor, StoredTensor)
        assert (tensor.dtype, as_bytes(tensor.read()).tolist()) == (name, raw[name].flatten().tolist())


def test_structure_and_plain_values_survive(saved):
    parameter = torch.nn.Parameter(torch.tensor(2.5))
    record = {"scale": 0.1, "none": None, "shape": torch.Size([2, 3]), "dtype": torch.float16}
    content = read_torch_file(saved({"record": record, "scalar": parameter, "empty": torch.zeros(0, 4)}))
    assert content["record"] == {"scale": 0.1, "none": None, "shape": [2, 3], "dtype": "torch.float16"}
    assert (content["scalar"].shape, content["scalar"].read()) == ((), 2.5)
    assert content["empty"].read().shape == (0, 4)


@pytest.mark.parametrize("seed", range(5))
def test_views_of_one_storage_read_as_torch_has_them(saved, monkeypatch, seed):
    monkeypatch.setattr(strided, "_WINDOW_BYTES", 200)
    rng = np.random.default_rng(seed)
    whole = torch.arange(12 * 10 * 9, dtype=torch.float32).reshape(12, 10, 9)
    views = {"offset": whole[5:], "expanded": whole[0, 0].expand(7, 9), "transposed": whole[3].T}
    for index in range(10):
        cuts = tuple(slice(int(rng.integers(4)), None, int(rng.integers(1, 4))) for _ in range(3))
        views[str(index)] = whole.permute(*rng.permutation(3).tolist())[cuts]
    for name, tensor in read_torch_file(saved(views)).items():
        assert np.array_equal(np.concatenate(list(tensor.tiles())), views[name].numpy())
        assert np.array_equal(tensor.read_rows(1, 2), views[name][1:2].numpy())


@pytest.mark.parametrize("form", ["legacy", "deflated", "unaligned", "spare-record"])
def test_files_that_torch_did_not_lay_out_for_mapping(saved, form):
    tensors = {"a": torch.randn(5, 3).bfloat16().T, "b": torch.randn(15).bfloat16()}
    path = saved(tensors, _use_new_zipfile_serialization=form != "legacy")
    if form == "spare-record":
        repacked(path, change=lambda members: members.update({"file/data/spare": bytes(30)}))
    elif form != "legacy":
        repacked(path, zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED)
    for name, tensor in read_torch_file(path).items():
        assert np.array_equal(tensor.read_floats(), tensors[name].float().numpy())


def test_large_unmappable_file_is_refused(saved, monkeypatch):
    monkeypatch.setattr(torch_reader, "LOADED_BYTES", 1 << 16)
    with pytest.raises(UnsupportedError, match="Save it again"):
        read_torch_file(repacked(saved({"a": torch.zeros(1 << 16)}), zipfile.ZIP_DEFLATED))


def test_a_file_larger_than_any_memory_is_read_in_place(saved):
    # Neither the file's holes nor these pages are ever touched.
    area = mmap.mmap(-1, 1 << 40, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    with torch.serialization.skip_data(), warnings.catch_warnings(action="ignore"):
        path = saved({"a": torch.frombuffer(area, dtype=torch.float32).view(1 << 28, 1 << 10)})
    with path.open("r+b") as file:
        file.seek(read_torch_file(path)["a"].offset + (1 << 40) - 4)
        file.write(np.float32(7).tobytes())
    assert read_torch_file(path)["a"].read_rows((1 << 28) - 1, 1 << 28)[0, -2:].tolist() == [0, 7]
    path.unlink()


@pytest.mark.parametrize("change", ["names swapped", "no CRC"])
def test_records_are_found_by_name_as_torch_finds_them(saved, monkeypatch, change):
    monkeypatch.setattr(torch_reader, "LOADED_BYTES", 0)
    with serialization.config.patch({"save.compute_crc32": change != "no CRC"}):
        path = saved({"a": torch.zeros(4), "b": torch.ones(4)})
    if change == "names swapped":
        swap = {b"/data/0": b"/data/1", b"/data/1": b"/data/0"}
        path.write_bytes(re.sub(b"/data/[01]", lambda name: swap[name[0]], path.read_bytes()))
    found = {name: tensor.read().tolist() for name, tensor in read_torch_file(path).items()}
    assert found == {name: tensor.tolist() for name, tensor in torch.load(path).items()}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_object_is_refused_and_never_run(saved, tmp_path, zipped):
    path = saved({"a": MakesAFolder(tmp_path / "ran")}, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UnsupportedError, match=r"pickled object \w+\.mkdir"):
        read_torch_file(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "pickled object torch.nn.modules.linear.Linear"),
        ([torch.zeros(2)], "holds a list"),
        ({"a": {"b": torch.eye(3).to_sparse()}}, "a.b: only plain dense"),
        ({"a": torch.zeros(2, device="meta")}, "on meta"),
        ({"a": torch.zeros(2, dtype=torch.complex128)}, "complex128"),
        ({"a": {1, 2}}, "a: this set"),
    ],
)
def test_other_content_is_refused_by_name(saved, content, message):
    with pytest.raises(UnsupportedError, match=message):
        read_torch_file(saved(content))


def test_newer_pickle_protocol(saved):
    with pytest.raises(UnsupportedError, match="protocol 4"):
        read_torch_file(saved({"a": torch.zeros(2)}, pickle_protocol=4))


def test_container_that_holds_itself(saved):
    loop = {}
    loop["again"] = loop
    assert code_of(saved(loop)) == "limit-exceeded"


def test_truncated_file(saved):
    path = saved({"a": torch.zeros(1000)})
    path.write_bytes(path.read_bytes()[:3000])
    assert code_of(path) == "file-truncated"


def test_record_shorter_than_its_tensor(saved):
    path = saved({"a": torch.zeros(100), "b": torch.ones(1000)})
    assert (
        code_of(repacked(path, change=lambda members: members.update({"file/data/0": bytes(8)})))
        == "header-invalid"
    )


def test_flipped_bit_in_the_pickle(saved):
    path = saved({"seed": 77, "a": torch.zeros(2)})
    path.write_bytes(path.read_bytes().replace(pickle.BININT1 + b"\x4d", pickle.BININT1 + b"\x4c", 1))
    assert code_of(path) == "header-invalid"


@pytest.mark.parametrize(
    ("content", "code"),
    [(b"", "header-invalid"), (b"<html>", "header-invalid"), (b"version https://git-lfs.", "lfs-pointer")],
)
def test_not_a_torch_file(tmp_path, content, code):
    (tmp_path / "file.pt").write_bytes(content)
    assert code_of(tmp_path / "file.pt") == code


def test_random_damage_gives_the_data_or_a_clear_error(saved):
    path = saved({"a": {"b": torch.zeros(4, 4).T, "c": 1.5}})
    sound, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        data = bytearray(sound)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        try:
            content = read_torch_file(path)["a"]
            assert (content["b"].read().shape, content["c"]) == ((4, 4), 1.5)
        except WeighbridgeError:
            refused += 1
    assert refused
