"""Printing. Names and messages come from files that we did not write, so they go out as plain text."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, TextIO

import typer

from weighbridge.ir.findings import Finding
from weighbridge.reports.caveats import verdict_caveat
from weighbridge.reports.printable import printable

if TYPE_CHECKING:
    from weighbridge.reports.model import Report

FAILED, COULD_NOT_RUN = 1, 2
_MOST_FINDINGS_SHOWN = 40


def say(text: str = "", stream: TextIO | None = None) -> None:
    """Print one line."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def print_error(message: str) -> None:
    say(f"error: {message}", sys.stderr)


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_findings(findings: Sequence[Finding]) -> None:
    for finding in findings[:_MOST_FINDINGS_SHOWN]:
        say(f"{finding.severity} [{finding.code}] {finding}")
    if len(findings) > _MOST_FINDINGS_SHOWN:
        say(f"... and {len(findings) - _MOST_FINDINGS_SHOWN:,} more findings; --report keeps them all")


def print_report(report: "Report") -> None:
    rows = []
    for check in report.checks:
        place = ", ".join(dict.fromkeys(filter(None, (check.backend, check.device))))
        rows.append((check.name, check.status, f"{check.summary} [{place}]" if place else check.summary))
    print_table(rows)
    print_findings(report.findings)


def finish(report: "Report", last_line: str | None = None) -> NoReturn:
    """Print a report, and exit with the code for its verdict."""
    print_report(report)
    fidelity = f", {report.fidelity}" if report.fidelity and report.passed else ""
    subject = report.checkpoint
    verdict = f"{report.verdict.upper()}: {subject.path} ({subject.format or 'unknown format'}{fidelity})"
    say((last_line or verdict) + verdict_caveat(report.findings))
    if report.serve_command:
        say("Serve it with:")
        say(f"  {report.serve_command}")
    raise typer.Exit(0 if report.passed else FAILED)
