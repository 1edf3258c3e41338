"""Ctrl-C, and a scheduler's request to stop, from the first import to the last clean-up."""

import os
import signal
import sys
from collections.abc import Callable

INTERRUPTED = 130


def leave_on_interrupt(code: int, message: str = "") -> None:
    """For when there is nothing to clean up, and nobody to catch an exception."""

    def leave(*_: object) -> None:
        try:
            os.write(2, message.encode())
        finally:
            os._exit(code)

    _handle(leave)


def raise_on_interrupt() -> list[int]:
    """Work stops with a KeyboardInterrupt, which keeps finished shards. Gives the signals as they come."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def try_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python prints and drops an exception in a finalizer or a callback, and the work would go on."""
        if issubclass(lost.exc_type, KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            sys.__unraisablehook__(lost)

    _handle(stop)
    sys.unraisablehook = try_again
    return received


def _handle(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        # A shell starts a background job with Ctrl-C ignored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)
