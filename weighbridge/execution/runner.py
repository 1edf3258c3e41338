"""Runs pure tasks on local threads. The kernels and file calls that they spend their time in free the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Protocol, TypeVar

from weighbridge.execution.slots import Slots, stepping_aside
from weighbridge.ir.cores import usable_cores
from weighbridge.ir.findings import WeighbridgeError

Task = TypeVar("Task")
Result = TypeVar("Result")

# The Python between the kernels runs on one core at a time, and each thread adds buffers.
_MOST_THREADS_BY_DEFAULT = 32


class Runner(Protocol):
    workers: int
    # Whether tasks run in other processes, which must never write to one file together.
    is_remote: bool

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
        """The results, in the order of the tasks. The first error stops the rest, and so does `close`."""

    def beside(
        self, stage: Callable[[], Result], wake: Callable[[], None] | None = None
    ) -> AbstractContextManager[Callable[[], Result]]:
        """Lets `stage` run while the block does, and gives the function that waits for its result.

        The stages share the workers. An error in the block stops them, and the runner is then spent.
        `wake` is then called too, for a stage that may be waiting for something that the block was to do.
        """


class Threads:
    is_remote = False

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise WeighbridgeError(f"--workers must be at least 1, not {workers}")
        self.workers = workers or min(usable_cores(), _MOST_THREADS_BY_DEFAULT)
        self._slots = Slots(self.workers)
        self._is_stopped = False

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
        def run(task: Task) -> Result:
            with self._slots:
                if self._is_stopped:
                    raise CancelledError
                return function(task)

        pool = ThreadPoolExecutor(self.workers)
        pending: deque[Future[Result]] = deque()
        try:
            for task in tasks:
                pending.append(pool.submit(run, task))
                if len(pending) >= 8 * self.workers:
                    yield awaited(pending.popleft())
            while pending:
                yield awaited(pending.popleft())
        finally:
            with stepping_aside():
                pool.shutdown(cancel_futures=True)

    @contextmanager
    def beside(
        self, stage: Callable[[], Result], wake: Callable[[], None] | None = None
    ) -> Iterator[Callable[[], Result]]:
        with ThreadPoolExecutor(1) as thread:
            try:
                yield thread.submit(copy_context().run, stage).result
            except BaseException:
                self._is_stopped = True
                if wake:
                    wake()
                raise


def computing_threads(workers: int | None) -> Threads:
    """At most one for each core: more would only be slower, and take more memory."""
    return Threads(workers and min(workers, usable_cores()))


def awaited(future: Future[Result]) -> Result:
    if future.done():
        return future.result()
    with stepping_aside():
        return future.result()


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
