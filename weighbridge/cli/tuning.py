"""Settings of the whole process, which a command may choose and a library may not."""

import atexit
import ctypes
import gc
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Our own threads already fill the cores; BLAS starting as many again only adds start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A large model is a million small objects that all stay alive, so collecting often is waste.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collections)
    # glibc would hand each freed tile back to the system, and then take page faults on the next one.
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_MMAP_THRESHOLD, 32 << 20)
        configure(_TRIM_THRESHOLD, 64 << 20)


def _skip_last_collections() -> None:
    """Python's shutdown would walk every object several times. But Triton calls what is left a leak."""
    if "triton" not in sys.modules:
        gc.freeze()
