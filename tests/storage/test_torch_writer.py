import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from tests.support.adapters import carry_out
from weighbridge.ir.dtypes import ITEM_BYTES
from weighbridge.ir.tensor import ComputedByColumns, InMemory, constant
from weighbridge.storage.containers.torch_reader import read_torch_file
from weighbridge.storage.containers.torch_types import TORCH_DTYPES
from weighbridge.storage.containers.torch_writer import plan_torch_file
from weighbridge.storage.output.writer import holds_pieces


def written(package, folder, name="out.pt"):
    return carry_out(plan_torch_file(package), folder / name)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_dtype(tmp_path, mmap):
    raw = np.random.default_rng(0).integers(0, 2, (3, 16), np.uint8)
    package = {name: InMemory("U8", raw).view(name, (3, 16 // ITEM_BYTES[name])) for name in TORCH_DTYPES}
    for name, tensor in torch.load(written(package, tmp_path), weights_only=True, mmap=mmap).items():
        assert tensor.dtype == getattr(torch, TORCH_DTYPES[name])
        assert np.array_equal(tensor.view(torch.uint8).numpy(), raw)


def test_plain_values_and_odd_shapes(tmp_path):
    plain = {"é": [None, True, False, 0, -129, 128, 1 << 63, 1 / 3, (1, "x")], "nested": {"empty": {}}}
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    tensors = {
        "scalar": InMemory("F32", 2.5),
        "empty": constant("F16", (0, 3), 0),
        "columns": ComputedByColumns("I32", (3, 4), lambda start, stop: values[:, start:stop]),
    }
    loaded = torch.load(written({"plain": plain, **tensors}, tmp_path), weights_only=True)
    assert loaded["plain"] == plain
    assert (loaded["scalar"].shape, loaded["scalar"].item(), loaded["empty"].shape) == ((), 2.5, (0, 3))
    assert loaded["columns"].tolist() == values.tolist()


def test_a_tensor_given_twice_shares_its_storage(tmp_path):
    tensor = constant("BF16", (64, 64), 1)
    loaded = torch.load(written({"a": tensor, "b": tensor}, tmp_path), weights_only=True)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def test_the_archive_is_sound_aligned_and_repeatable(tmp_path):
    package = {"a": constant("U8", (7,), 3), "b": constant("F32", (1000, 1000), 2)}
    plan, path = plan_torch_file(package), written(package, tmp_path)
    plan.finish(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert path.stat().st_size == plan.size
    assert holds_pieces(path, list(plan.pieces()))
    assert [tensor.offset % 64 for tensor in read_torch_file(path).values()] == [0, 0]
    assert path.read_bytes() == written(package, tmp_path, "other.pt").read_bytes()


def test_an_unfinished_file_is_no_archive(tmp_path):
    plan_torch_file({"a": constant("U8", (7,), 3)}).create(tmp_path / "out.pt")
    assert not zipfile.is_zipfile(tmp_path / "out.pt")


def test_memory_stays_far_below_the_size_of_the_file(tmp_path):
    tracemalloc.start()
    path = written({"large": constant("F32", (4096, 4096), 1)}, tmp_path)
    total = sum(int(tile.sum()) for tile in read_torch_file(path)["large"].tiles())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 4096 * 4096
    assert peak < path.stat().st_size / 8
    path.unlink()
