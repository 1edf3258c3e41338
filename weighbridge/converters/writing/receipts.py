"""Recording finished work, so that a later run can go on from it."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Self

from weighbridge.storage.output.staging import Staging
from weighbridge.storage.output.writer import flush


class Receipts:
    """A receipt is written once its file is on the disk. That wait has its own thread."""

    def __init__(self, staging: Staging) -> None:
        self.staging = staging
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._thread.shutdown()
        if error is None:
            self.check()

    def record(self, name: str, receipt: str) -> None:
        self._last = self._thread.submit(self._record, self._last, name, receipt)

    def check(self) -> None:
        """Raise the error that ended the recording, such as a disk that could not take the bytes."""
        if self._last is not None and self._last.done():
            self._last.result()

    def _record(self, previous: Future[None] | None, name: str, receipt: str) -> None:
        if previous is not None:
            previous.result()
        flush(self.staging.output / name)
        self.staging.mark_finished(name, receipt)
