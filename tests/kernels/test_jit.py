import errno
import subprocess
import sys

import numba
import numpy as np
import pytest

from weighbridge.kernels.cpu import cache
from weighbridge.kernels.cpu.jit import kernel


def test_a_kernel_compiles_where_no_cache_folder_is_writable(monkeypatch):
    def refuse(locator):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)

    @kernel()
    def total(values):
        return values.sum()

    assert total(np.arange(5)) == 10
    assert total.stats.cache_path is None


def test_a_kernel_runs_when_the_cache_disk_is_full(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "save", refuse)

    @kernel()
    def largest(values):
        return values.max()

    assert largest(np.arange(5)) == 4


def test_a_cached_kernel_loads_without_the_compiler():
    script = """
import sys, numpy as np
from weighbridge.kernels.cpu.repack import transpose_words
words = np.arange(256, dtype=np.uint32).reshape(16, 16)
transpose_words(words, turned := np.empty_like(words))
print((turned == words.T).all(), "numba.np.arraymath" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs[1].split() == ["True", "False"]


def doubling():
    """A new dispatcher each time, as a new process would have."""

    @kernel()
    def double(value):
        return 2 * value

    return double


def _zeroed_code(data):
    start = data.find(b"ELF") + 64 if b"ELF" in data else len(data) // 2
    return data[:start] + bytes(64) + data[start + 64 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: np.random.default_rng(0).bytes(len(data)),
    "another pickle": lambda data: b"I1\n.",
    "zeros inside": _zeroed_code,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_compiled_again_and_mended(monkeypatch, tmp_path, files, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    doubling()(1)
    (file,) = tmp_path.rglob(files)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    first, second = doubling(), doubling()
    assert (first(21), second(21)) == (42, 42)
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_changed_helper_compiles_its_kernels_again(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    hits = []
    for number, source in enumerate(("old", "old", "new", "new")):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "lanes.py").write_text(source)
        monkeypatch.setattr(cache, "_SOURCES", folder)
        (double := doubling())(1)
        hits.append(len(double.stats.cache_hits))
    assert hits == [0, 1, 0, 1]


def test_the_code_of_another_signature_is_never_run(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    double = doubling()
    double(1), double(1.0)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert doubling()(1.25) == 2.5
