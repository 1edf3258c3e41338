"""A fixed number of places for tasks, shared by stages that run at the same time."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Up to this many elements, the calls around a kernel take longer than the kernel.
_SMALL_SIZE = 1 << 16


class Slots:
    """First come, first served. A semaphore would let one stage's threads keep the slots among themselves."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[threading.Lock] = deque()
        self._guard = threading.Lock()

    def __enter__(self) -> None:
        turn = threading.Lock()
        with self._guard:
            if self._free:
                self._free -= 1
            else:
                turn.acquire()
                self._queue.append(turn)
        turn.acquire()
        _held.slots = self

    def __exit__(self, *_: object) -> None:
        _held.slots = None
        with self._guard:
            if self._queue:
                self._queue.popleft().release()
            else:
                self._free += 1


class _Held(threading.local):
    slots: Slots | None = None
    has_turn = False


_held = _Held()
# Nobody waits for it while holding a slot, so its holder always gets one.
_turn = threading.Lock()


@contextmanager
def stepping_aside() -> Iterator[None]:
    """A task that waits for other tasks lends them its slot and its turn meanwhile."""
    slots, had_turn = _held.slots, _held.has_turn
    if slots:
        slots.__exit__()
    _end_turn()
    try:
        yield
    finally:
        if had_turn:
            _held.has_turn = _turn.acquire()
        if slots:
            slots.__enter__()


@contextmanager
def taking_turns(sizes: Sequence[int]) -> Iterator[None]:
    """If the tensors of a task are small, lets one such task run at a time.

    It spends its time in Python. Two would hand each other the GIL at every call, and take twice as long as
    one after the other.
    """
    if _held.has_turn or sum(sizes) > _SMALL_SIZE * len(sizes):
        yield
        return
    try:
        with stepping_aside():
            _held.has_turn = _turn.acquire()
        yield
    finally:
        _end_turn()


def _end_turn() -> None:
    if _held.has_turn:
        _held.has_turn = False
        _turn.release()
