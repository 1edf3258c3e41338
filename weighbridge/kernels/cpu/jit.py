"""The one way that CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

Kernel = Callable[..., Any]


def kernel(*variant: object) -> Callable[[Kernel], Kernel]:
    """Compile without the GIL. A closure passes the constants that it was specialised for."""

    def compile_lazily(function: Kernel) -> Kernel:
        # Numba names cache files and symbols after the function, so each variant needs its own name.
        function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
        options = {"nogil": True, "error_model": "numpy"}
        try:
            compiled: Kernel = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, so every process compiles for itself
            compiled = numba.njit(**options)(function)
        return compiled

    return compile_lazily


def helper(function: Kernel) -> Kernel:
    """A function for kernels to call. LLVM inlines it, and folds its constant arguments."""
    compiled: Kernel = numba.njit(nogil=True, error_model="numpy", forceinline=True)(function)
    return compiled
