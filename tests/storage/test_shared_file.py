"""One file and many writers, on a disk and in memory."""

import errno
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from weighbridge.ir.findings import CheckpointError
from weighbridge.storage.output import shared_file
from weighbridge.storage.output.shared_file import SharedFile

DATA = np.random.default_rng(0).integers(0, 256, 12_000_001, np.uint8)


@pytest.fixture
def source(tmp_path):
    DATA.tofile(tmp_path / "source")
    return str(tmp_path / "source")


@pytest.fixture
def in_memory():
    if not os.path.isdir("/dev/shm"):
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def empty(folder):
    with (folder / "target").open("wb") as file:
        file.truncate(DATA.size)
    return folder / "target"


def fill(file, source, seed):
    """Runs of any length and alignment, computed or copied, from four threads."""
    edges = [0, *sorted(np.random.default_rng(seed).integers(0, DATA.size, 5).tolist()), DATA.size]

    def run(number):
        begin, end = edges[number : number + 2]
        if number % 2:
            file.write(begin, DATA[begin:end])
        else:
            file.copy(begin, source, begin, end - begin)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(len(edges) - 1)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("place", ["tmp_path", "in_memory"])
def test_every_byte_arrives(request, source, place, seed):
    target = empty(request.getfixturevalue(place))
    with SharedFile(target) as file:
        fill(file, source, seed)
    assert target.read_bytes() == DATA.tobytes()


@pytest.mark.parametrize("has_pages", [True, False])
def test_a_busy_file_in_memory_is_written_through_its_mapping(source, in_memory, monkeypatch, has_pages):
    target, mapped, fill_mapped = empty(in_memory), [], shared_file._fill_mapped
    monkeypatch.setattr(
        shared_file, "_fill_mapped", lambda *given: mapped.append(fill_mapped(*given)) or mapped[-1]
    )
    if not has_pages:
        monkeypatch.setattr(shared_file, "_MADV_POPULATE_WRITE", -1)
    with SharedFile(target) as file, file._busy:
        fill(file, source, 0)
    assert mapped and (has_pages or not any(mapped))
    assert target.read_bytes() == DATA.tobytes()


@pytest.mark.parametrize("code", ["EIO", "ENOENT", "EXDEV", "ENOSYS", "EPERM", "EBADF", "ETXTBSY", None])
def test_a_file_system_may_refuse_to_copy_or_stop_halfway(tmp_path, source, monkeypatch, code):
    target, calls = empty(tmp_path), []

    def copy_file_range(given, descriptor, count, offset, position):
        calls.append(count)
        if len(calls) == 1:
            return os.pwrite(descriptor, os.pread(given, 1001, offset), position)
        if code:
            raise OSError(getattr(errno, code), code)
        return 0

    monkeypatch.setattr(os, "copy_file_range", copy_file_range, raising=False)
    with SharedFile(target) as file:
        file.copy(0, source, 0, DATA.size)
    assert len(calls) == 2 and target.read_bytes() == DATA.tobytes()


def test_a_source_that_is_too_short_is_named(tmp_path, source):
    with SharedFile(empty(tmp_path)) as file, pytest.raises(CheckpointError, match="became shorter"):
        file.copy(0, source, 10, DATA.size)
