"""Running the same tasks on Dask workers that share our file system."""

import logging
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from weighbridge._version import __version__
from weighbridge.execution.runner import Result, Runner, Task, computing_threads
from weighbridge.ir.findings import WeighbridgeError

_SECONDS_TO_CONNECT = 20
_SECONDS_FOR_A_WORKER = 300


class Cluster:
    is_remote = True

    def __init__(self, client: Any) -> None:
        self._client = client
        self.workers = sum(client.nthreads().values())

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
        import cloudpickle

        pending: deque[Any] = deque()
        try:
            with _naming_losses():
                for task in tasks:
                    # As bytes, since Dask would search a task's lists and tuples for tasks of its own.
                    pickled = cloudpickle.dumps((function, task))
                    pending.append(self._client.submit(_call, pickled, pure=False))
                    if len(pending) >= 4 * max(self.workers, 16):
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
        finally:
            with suppress(Exception):  # a scheduler that is gone has nothing to cancel
                self._client.cancel(list(pending))

    def beside(
        self, stage: Callable[[], Result], wake: Callable[[], None] | None = None
    ) -> AbstractContextManager[Callable[[], Result]]:
        """The stage runs when its result is asked for."""
        return nullcontext(stage)


@contextmanager
def open_runner(workers: int | None, cluster: str | None) -> Iterator[Runner]:
    """Threads; or the Dask scheduler at an address; or, for `local`, worker processes on this machine."""
    threads = computing_threads(workers)
    if cluster is None:
        yield threads
        return
    try:
        from distributed import Client, LocalCluster
    except ImportError as error:
        raise WeighbridgeError("--cluster needs Dask: pip install 'weighbridge[cluster]'") from error
    with ExitStack() as stack:
        log = logging.getLogger("distributed.client")
        log.addFilter(_is_news)
        stack.callback(log.removeFilter, _is_news)
        address: Any = cluster
        if cluster == "local":
            local = LocalCluster(
                n_workers=workers or threads.workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.ERROR,
            )
            address = stack.enter_context(local)
        try:
            client = stack.enter_context(Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False))
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
            versions = set(client.run(_version).values())
        except (OSError, ValueError, ImportError) as error:
            raise WeighbridgeError(
                f"--cluster {cluster}: no Dask worker with Weighbridge can be reached: {error}"
            ) from error
        if versions != {__version__}:
            raise WeighbridgeError(
                f"--cluster {cluster}: workers run Weighbridge {sorted(versions)}, not {__version__}"
            )
        if cluster == "local":
            client.run(_ignore_ctrl_c)
        yield Cluster(client)


def _is_news(record: logging.LogRecord) -> bool:
    """Closing a client cancels its search for a lost scheduler, and Dask logs that with a traceback."""
    from asyncio import CancelledError

    return not (record.exc_info and isinstance(record.exc_info[1], CancelledError))


def _ignore_ctrl_c() -> None:
    """The terminal signals our workers too, and each would print a traceback. We stop them ourselves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _version() -> str:
    return __version__


def _call(pickled: bytes) -> Any:
    import cloudpickle

    function, task = cloudpickle.loads(pickled)
    return function(task)


@contextmanager
def _naming_losses() -> Iterator[None]:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        yield
    except (KilledWorker, CancelledError, ClosedClientError, CommClosedError) as error:
        raise WeighbridgeError(
            f"the cluster lost a task or its scheduler ({type(error).__name__}). Mend it, and run again."
        ) from error
