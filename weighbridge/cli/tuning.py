"""Settings of the whole process, which a command may choose and a library may not."""

import atexit
import ctypes
import gc
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    # Our own threads already fill the cores; BLAS starting as many again only adds start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Looking for pydantic's plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # The imports and a large model are many small objects that all stay alive, so collecting often is waste.
    gc.set_threshold(250_000)
    atexit.register(_skip_last_collections)
    # glibc would hand each freed tile back to the system, and then take page faults on the next one.
    library = ctypes.CDLL(None)
    if configure := getattr(library, "mallopt", None):
        configure(_MMAP_THRESHOLD, 32 << 20)
        configure(_TRIM_THRESHOLD, 64 << 20)
        # Each thread would keep its own freed tiles.
        configure(_ARENA_MAX, 1)
    # A collection means that small objects are piling up, and Python never puts those in malloc's free space.
    if trim := getattr(library, "malloc_trim", None):
        gc.callbacks.append(lambda phase, _: phase == "stop" and trim(0))


def _skip_last_collections() -> None:
    """Python's shutdown would walk every object several times. But Triton calls what is left a leak."""
    if "triton" not in sys.modules:
        gc.freeze()
