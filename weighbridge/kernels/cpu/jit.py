"""The one way that CPU kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from weighbridge.kernels.cpu.cache import KernelCache

Kernel = Callable[..., Any]


def kernel(*variant: object) -> Callable[[Kernel], Kernel]:
    """Compile without the GIL. A closure passes the constants that it was specialised for."""

    def compile_lazily(function: Kernel) -> Kernel:
        # Numba names cache files and symbols after the function, so each variant needs its own name.
        function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
        dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
        with suppress(RuntimeError):  # no folder is writable, so every process compiles for itself
            dispatcher._cache = KernelCache(function)  # `cache=True` does this, and takes no other class
        compiled: Kernel = dispatcher
        return compiled

    return compile_lazily


def helper(function: Kernel) -> Kernel:
    """A function for kernels to call. LLVM inlines it, and folds its constant arguments."""
    compiled: Kernel = numba.njit(nogil=True, error_model="numpy", forceinline=True)(function)
    return compiled
