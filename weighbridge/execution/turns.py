"""Tasks on many small tensors, which spend their time in Python and so gain nothing from threads."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

# Up to this many elements, the calls around a kernel take longer than the kernel.
_SMALL_SIZE = 1 << 16
_turn = threading.RLock()


def taking_turns(sizes: Iterable[int]) -> AbstractContextManager[object]:
    """Lets one such task run at a time. Two would hand each other the GIL at every call, and take twice as
    long as one after the other."""
    return _turn if all(size <= _SMALL_SIZE for size in sizes) else nullcontext()
