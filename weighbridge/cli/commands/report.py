"""`weighbridge report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from weighbridge.cli.output import say

EXAMPLES = """\b
Examples:
  weighbridge report report.json report.html junit.xml
  weighbridge report report.json >> "$GITHUB_STEP_SUMMARY"

It exits with 0 whatever the report's verdict; `weighbridge gate` judges a report."""


def command(
    saved: Annotated[Path, Argument(metavar="REPORT", help="A JSON report of convert, verify or audit.")],
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            help="Where to write: .json, .md, .xml or .html. Default: Markdown on stdout.",
        ),
    ] = None,
    report: Annotated[
        list[Path] | None, Option("--report", "--output", "-o", metavar="FILE", help="The same as FILE.")
    ] = None,
) -> None:
    """Render a saved JSON report as Markdown, JUnit XML or HTML."""
    from weighbridge.reports.files import report_paths, save
    from weighbridge.reports.markdown import render_markdown
    from weighbridge.verifiers.gate.documents import read_report

    paths = report_paths([*(files or ()), *(report or ())])
    loaded = save(read_report(saved), paths)
    for line in [] if paths else render_markdown(loaded).splitlines():
        say(line)
    for path in paths:
        say(f"wrote {path}", sys.stderr)
