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
