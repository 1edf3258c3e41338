"""A fixed number of places for tasks, shared by stages that run at the same time."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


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


_held = _Held()


@contextmanager
def stepping_aside() -> Iterator[None]:
    """A task that waits for other tasks lends them its slot meanwhile."""
    if (slots := _held.slots) is None:
        yield
        return
    slots.__exit__()
    try:
        yield
    finally:
        slots.__enter__()
