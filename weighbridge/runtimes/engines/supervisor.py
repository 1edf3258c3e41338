"""`python supervisor.py COMMAND...` runs a command, and ends it with all that it started.

That happens when the command exits, and when standard input closes. So no process outlives Weighbridge,
even if Weighbridge is killed. The exit status is the command's, as a shell would give it.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
CANNOT_START = 127


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        # Processes that leave the command's group become our children when their parents die.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(error, file=sys.stderr)
        return CANNOT_START

    def end_group(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def end_with_input() -> None:
        os.read(0, 1)
        end_group()

    signal.signal(signal.SIGTERM, end_group)
    threading.Thread(target=end_with_input, daemon=True).start()
    status = process.wait()
    end_group()
    while orphans := _children():
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    return 128 - status if status < 0 else status


def _children() -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(file.parent.name))
    return found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
