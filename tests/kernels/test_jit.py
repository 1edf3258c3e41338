import errno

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
