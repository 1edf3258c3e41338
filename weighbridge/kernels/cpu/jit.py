"""The one way that CPU kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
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
        _tolerate_a_full_cache(compiled)
        return compiled

    return compile_lazily


def _tolerate_a_full_cache(compiled: Kernel) -> None:
    """Numba fails the call whose code it cannot save, and has no public way to say otherwise."""
    cache = getattr(compiled, "_cache", None)
    if cache is not None and hasattr(cache, "_guard_against_spurious_io_errors"):
        cache._guard_against_spurious_io_errors = lambda: suppress(OSError)


def helper(function: Kernel) -> Kernel:
    """A function for kernels to call. LLVM inlines it, and folds its constant arguments."""
    compiled: Kernel = numba.njit(nogil=True, error_model="numpy", forceinline=True)(function)
    return compiled
