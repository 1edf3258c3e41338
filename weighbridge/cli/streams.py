"""Standard streams that may be closed, or lose their reader, without changing the verdict."""

import errno
import io
import os
import sys
from typing import TextIO

# Nobody is listening: a closed pipe or socket, or a stream that is not open for writing.
_UNHEARD = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


class Outlet(io.FileIO):
    """Takes every write. `failure` is why output was lost that somebody may have wanted."""

    failure: OSError | None = None

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = self.isatty()

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _UNHEARD and not self._is_terminal:
                self.failure = error
            return len(data)


def guard_streams() -> Outlet:
    """Replace stdout and stderr, and give the outlet of stdout."""
    # A closed stream's number would go to the next file that is opened, and a library's warning into a shard.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    output = Outlet(1)
    sys.stdout, sys.stderr = _text(output, sys.stdout), _text(Outlet(2), sys.stderr)
    return output


def _text(outlet: io.RawIOBase, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=True)
