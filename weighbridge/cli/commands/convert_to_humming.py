"""`weighbridge convert-to-humming`: `convert` and `verify`, under the flags of GSQ's converter."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from weighbridge.cli.output import finish, print_report
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.patterns import Patterns

EXAMPLES = """\b
Examples:
  weighbridge convert-to-humming --in-dir ./w4a16 --out-dir ./humming --verify-one 'layers\\.0\\.'
  weighbridge convert-to-humming --in-dir ./w4a16 --verify-only"""


def command(
    in_dir: Annotated[str, Option(metavar="SRC", help="The checkpoint to convert.")],
    out_dir: Annotated[str | None, Option(metavar="DST", help="The folder to write.")] = None,
    verify_only: Annotated[
        bool, Option("--verify-only", help="Check the conversion, and keep no output.")
    ] = False,
    verify_one: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Run the layers that match through a kernel.")
    ] = None,
    target_dtype: Annotated[
        str | None, Option(metavar="D", help="bfloat16 or float16. Default: the source's.")
    ] = None,
    symmetric: Annotated[bool, Option("--symmetric", help="Write no zero points.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace DST once the new output is whole.")
    ] = False,
) -> None:
    """Convert to Humming with the flags of GSQ's convert_to_humming.py."""
    from weighbridge.converters.convert import convert
    from weighbridge.formats.opening import open_checkpoint
    from weighbridge.verifiers.verify import verify

    if out_dir is None and not verify_only:
        raise WeighbridgeError("--out-dir is needed, unless --verify-only is given")
    if patterns := Patterns.parse(verify_one, "--verify-one"):
        patterns.demand_matches(
            "--verify-one", f"quantized layer of {in_dir}", list(open_checkpoint(in_dir).weights)
        )
    with ExitStack() as stack:
        if verify_only or out_dir is None:
            out_dir = str(
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weighbridge-")), "humming")
            )
        report = convert(
            in_dir, out_dir, "humming", dtype=target_dtype, symmetric=symmetric, overwrite=overwrite
        )
        if report.passed and (patterns or verify_only):
            print_report(report)
            report = verify(out_dir, checks="forward", layers=verify_one or None)
    finish(
        report, f"{report.verdict.upper()}: {in_dir} as Humming; nothing was kept" if verify_only else None
    )
