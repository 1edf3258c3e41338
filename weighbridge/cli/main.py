"""The entry point. It imports next to nothing until Ctrl-C and the standard streams are taken care of."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext

from weighbridge.cli.interrupts import INTERRUPTED, leave_on_interrupt, raise_on_interrupt

_INTERRUPTED_LINE = "error: interrupted\n"


def run(arguments: list[str], signals: Sequence[int] = ()) -> int:
    """Run a command line in this process, and return its exit code."""
    from weighbridge.cli.app import exit_code_of

    return exit_code_of(arguments, signals)


def main() -> None:
    leave_on_interrupt(INTERRUPTED, _INTERRUPTED_LINE)
    from weighbridge.cli.streams import guard_streams
    from weighbridge.cli.tuning import tune_process

    output = guard_streams()
    tune_process()
    from weighbridge.cli.output import COULD_NOT_RUN, print_error
    from weighbridge.execution.progress import log_progress

    try:
        signals = raise_on_interrupt()
        with nullcontext() if sys.stderr.isatty() else log_progress():
            code = run(sys.argv[1:], signals)
        sys.stdout.flush()
        if output.failure:
            print_error(f"the standard output cannot be written: {output.failure.strerror}")
            code = code or COULD_NOT_RUN
        leave_on_interrupt(code)
    except KeyboardInterrupt:
        leave_on_interrupt(code := INTERRUPTED)
        sys.stderr.write(_INTERRUPTED_LINE)
    sys.exit(code)
