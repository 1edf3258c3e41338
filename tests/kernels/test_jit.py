import errno
import subprocess
import sys

import numba
import numpy as np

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
