"""The list of commands, and how errors become exit codes."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from weighbridge._version import __version__
from weighbridge.cli import commands
from weighbridge.cli.interrupts import INTERRUPTED
from weighbridge.cli.output import COULD_NOT_RUN, print_error, print_report
from weighbridge.cli.repeats import OneValueEach
from weighbridge.execution.progress import show_progress
from weighbridge.ir.findings import WeighbridgeError

_EXAMPLES = """\b
Examples:
  weighbridge inspect ./model
  weighbridge convert ./model ./model-humming --to humming
  weighbridge verify ./model-humming --against ./model --report report.json
  weighbridge gate report.json --checkpoint ./model-humming

Exit codes: 0 passed, 1 a check failed, 2 could not run."""


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"weighbridge {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks. Works after a command too.")
    ] = False,
) -> None:
    """Convert quantized LLM checkpoints between runtimes, and prove that the weights arrived."""


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer takes these errors for the user's doing, and exits with 1 as if a check had failed."""
        try:
            return super().invoke(ctx)
        except (EOFError, BrokenPipeError) as error:
            raise WeighbridgeError(_describe(error)) from error


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(epilog=_EXAMPLES)(_options)
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        name, summary = found.name.replace("_", "-"), module.command.__doc__
        app.command(name, cls=OneValueEach, short_help=summary, epilog=module.EXAMPLES)(module.command)
    return app


def exit_code_of(arguments: list[str], signals: Sequence[int]) -> int:
    """`signals` fills as the process is interrupted."""
    debug = "--debug" in arguments
    try:
        with show_progress(sys.stderr.isatty()):
            build_app()([word for word in arguments if word != "--debug"], prog_name="weighbridge")
    except (SystemExit, KeyboardInterrupt) as stop:
        code = stop.code if isinstance(stop, SystemExit) else INTERRUPTED
        if code == INTERRUPTED:
            print_error(_with_notes("interrupted", stop))
        return code if isinstance(code, int) else 0
    except Exception as error:
        if signals:  # a library that is being imported turns Ctrl-C into an error of its own
            print_error(_with_notes("interrupted", error))
            return INTERRUPTED
        if isinstance(error, WeighbridgeError) and error.report:
            print_report(error.report)
        if debug:
            import traceback

            traceback.print_exc()
        print_error(_with_notes(_describe(error), error))
        return COULD_NOT_RUN
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, WeighbridgeError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {error} (--debug shows where)"


def _with_notes(message: str, error: BaseException | None) -> str:
    # Typer turns Ctrl-C into an exit, so the notes may lie further down the chain.
    while error is not None:
        for note in getattr(error, "__notes__", ()):
            message = f"{message.removesuffix('.')}. {note}"
        error = error.__context__
    return message
