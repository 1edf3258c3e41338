"""Small tensors are written together with their neighbours."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from weighbridge.ir.tensor import InMemory
from weighbridge.storage.containers.safetensors import read_header
from weighbridge.storage.output.writer import FilePlan, holds_pieces, write_pieces

DTYPES = {"F32": np.float32, "F16": np.float16, "U8": np.uint8}


def written(plan, path):
    plan.create(path)
    write_pieces(path, list(plan.pieces()))
    return load_file(path)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("lay_out", [FilePlan.safetensors, FilePlan.safetensors_by_module])
def test_any_mixture_of_sizes_and_origins_arrives(tmp_path, seed, lay_out):
    random = np.random.default_rng(seed)
    shapes = [(), (0,), (1,), (3, 5), (64, 64), (4097,), (16384,), (16385,), (300, 1000)]
    kinds = {f"m{n // 3}.p{n % 3}": str(random.choice(list(DTYPES))) for n in range(60)}
    arrays = {
        name: np.array(random.integers(0, 256, shapes[random.integers(len(shapes))]), DTYPES[dtype])
        for name, dtype in kinds.items()
    }
    save_file(arrays, tmp_path / "source")
    stored = read_header(tmp_path / "source")
    tensors = {n: stored[n] if random.random() < 0.5 else InMemory(kinds[n], arrays[n]) for n in arrays}
    plan = lay_out(tensors, "pt")
    found = written(plan, tmp_path / "out")
    assert found.keys() == arrays.keys() and all(np.array_equal(found[n], arrays[n]) for n in arrays)
    assert holds_pieces(tmp_path / "out", list(plan.pieces()))


def test_a_thousand_neighbours_take_one_read_and_one_write(tmp_path, monkeypatch):
    save_file({f"t{n:04}": np.full(8, n, np.float32) for n in range(1000)}, tmp_path / "source")
    plan, calls = FilePlan.safetensors(read_header(tmp_path / "source")), []
    for name in ("pwrite", "preadv"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *given, call=call: calls.append(call.__name__) or call(*given))
    assert written(plan, tmp_path / "out")["t0777"].tolist() == [777] * 8
    assert calls.count("pwrite") == 1 and calls.count("preadv") <= 2
