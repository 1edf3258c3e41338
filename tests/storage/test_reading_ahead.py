import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.containers.safetensors import read_header
from weighbridge.storage.containers.stored import SMALL_BYTES, reading_ahead


def saved(path, seed=0, count=400):
    random = np.random.default_rng(seed)
    sizes = [0, 1, SMALL_BYTES, SMALL_BYTES + 1, *np.random.default_rng(0).integers(1, SMALL_BYTES, count)]
    arrays = {f"t{index}": random.integers(0, 256, size, np.uint8) for index, size in enumerate(sizes)}
    save_file(arrays, path)
    return arrays


def test_small_tensors_read_in_any_order_are_what_was_saved(tmp_path):
    arrays = saved(tmp_path / "file")
    tensors = read_header(tmp_path / "file")
    with reading_ahead():
        for name in np.random.default_rng(1).permutation(list(arrays)):
            assert np.array_equal(tensors[name].read(), arrays[name])
            half = len(arrays[name]) // 2
            assert np.array_equal(tensors[name].read_rows(half, 2 * half), arrays[name][half : 2 * half])


def test_neighbours_share_one_opening_of_their_file(tmp_path, monkeypatch):
    save_file({f"t{index}": np.full(2, index) for index in range(1000)}, tmp_path / "file")
    tensors, opened, real = read_header(tmp_path / "file"), [], os.open
    monkeypatch.setattr(os, "open", lambda *arguments: opened.append(arguments) or real(*arguments))
    with reading_ahead():
        assert [tensors[f"t{index}"].read()[0] for index in range(1000)] == list(range(1000))
    assert len(opened) <= 2


def test_a_changed_file_is_refused_whatever_was_read_before(tmp_path):
    saved(tmp_path / "file", count=2)
    old = read_header(tmp_path / "file")["t4"]
    with reading_ahead():
        old.read()
    arrays = saved(tmp_path / "file", seed=1, count=2)
    os.utime(tmp_path / "file", ns=(1, 1))
    with reading_ahead():
        assert np.array_equal(read_header(tmp_path / "file")["t4"].read(), arrays["t4"])
        with pytest.raises(WeighbridgeError, match="changed"):
            old.read()
