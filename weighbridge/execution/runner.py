"""Runs pure tasks on local threads. The kernels and file calls that they spend their time in free the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from weighbridge.ir.findings import WeighbridgeError

Task = TypeVar("Task")
Result = TypeVar("Result")

# Beyond this many threads the disk is the limit, and each thread only adds buffers.
_MOST_THREADS_BY_DEFAULT = 8


class Runner(Protocol):
    workers: int
    # Whether tasks run in other processes, which must never write to one file together.
    is_remote: bool

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """The results, in the order of the tasks. The first error stops the rest."""


class Threads:
    is_remote = False

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise WeighbridgeError(f"--workers must be at least 1, not {workers}")
        self.workers = workers or min(usable_cores(), _MOST_THREADS_BY_DEFAULT)

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        pool = ThreadPoolExecutor(self.workers)
        pending: deque[Future[Result]] = deque()
        try:
            for task in tasks:
                pending.append(pool.submit(function, task))
                if len(pending) >= 8 * self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batches(items: Iterable[Task], cost: Callable[[Task], int], budget: int) -> Iterator[list[Task]]:
    """Consecutive items, grouped so that small ones do not each pay for a task."""
    batch: list[Task] = []
    total = 0
    for item in items:
        batch.append(item)
        total += cost(item)
        if total >= budget:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
