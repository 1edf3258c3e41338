"""A report as Markdown, short enough for a pull request or a model card."""

import re
from collections.abc import Iterable, Iterator, Sequence

from weighbridge.ir.findings import Finding
from weighbridge.reports.caveats import verdict_caveat
from weighbridge.reports.model import Check, Report
from weighbridge.reports.printable import printable
from weighbridge.reports.wording import (
    figures_text,
    layer_error,
    location_of,
    place_of,
    subjects_of,
    worst_first,
)

# GitHub cuts a comment off at 65,536 characters.
_MOST_FINDINGS, _MOST_LAYERS, _MOST_FILES, _LONGEST_TEXT = 40, 10, 50, 400
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"})
_MARKUP = re.compile(r"[\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])")
# Forges turn addresses, mentions and issue numbers into links, even where they are escaped.
_LINK_START = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?<=@)|(?<=(?<!&)#)(?=\d)", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"\w[\w./@:+ ()-]*")
_COMMAND = re.compile(r"`((?:weighbridge|git|hf) [\w .=/-]+)`")


def render_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def escaped(text: str) -> str:
    shown = printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "...")
    return _LINK_START.sub("&#8203;", _MARKUP.sub(r"\\\g<0>", shown).translate(_ENTITIES))


def quoted(name: str) -> str:
    return f"`{name}`" if len(name) <= _LONGEST_TEXT and _PLAIN_NAME.fullmatch(name) else escaped(name)


def _advice(text: str) -> str:
    """The commands in a fix stay code."""
    parts = _COMMAND.split(text)
    return "".join(f"`{part}`" if index % 2 else escaped(part) for index, part in enumerate(parts))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _omitted(total: int, shown: int, noun: str) -> list[str]:
    return [f"{total - shown:,} more {noun} are in the JSON and HTML reports."] if total > shown else []


def _blocks(report: Report) -> Iterator[str]:
    caveat = escaped(verdict_caveat(report.findings))
    yield f"## Weighbridge {report.command}: {report.verdict.upper()}{caveat}"
    facts = [
        f"- {role}: {quoted(subject.path)}"
        + (f" ({escaped(subject.format)})" if subject.format else "")
        + (f" at {quoted(subject.hub_commit)}" if subject.hub_commit else "")
        for role, subject in subjects_of(report)
    ]
    yield "\n".join(facts + ([f"- Fidelity: **{report.fidelity}**"] if report.fidelity else []))
    yield markdown_table(("Check", "Status", "Result"), map(_check_row, report.checks))
    if report.findings:
        yield "### Findings"
        rows = map(_finding_row, report.findings[:_MOST_FINDINGS])
        yield markdown_table(("Severity", "Code", "Where", "What", "Fix"), rows)
        yield from _omitted(len(report.findings), _MOST_FINDINGS, "findings")
    for check in report.checks:
        yield from _worst_layers(check)
    yield from _digests(report)
    if report.versions:
        yield (
            "Made with "
            + escaped(", ".join(f"{name} {number}" for name, number in report.versions.items()))
            + "."
        )


def _check_row(check: Check) -> tuple[str, ...]:
    summary = f"{check.summary} ({place_of(check)})" if place_of(check) else check.summary
    return escaped(check.name), "**failed**" if check.status == "failed" else check.status, escaped(summary)


def _finding_row(finding: Finding) -> tuple[str, ...]:
    where = quoted(location_of(finding)) + (f" and {finding.count - 1:,} more" if finding.count > 1 else "")
    details = (("", finding.message), ("expected ", finding.expected), ("found ", finding.found))
    what = "; ".join(label + escaped(text) for label, text in details if text)
    return finding.severity, quoted(finding.code), where, what, _advice(finding.fix or "")


def _worst_layers(check: Check) -> Iterator[str]:
    layers = [layer for layer in worst_first(check.layers) if layer.status == "failed" or layer_error(layer)]
    if layers:
        yield f"### Worst layers: {escaped(check.name)}"
        rows = (
            (
                quoted(layer.module),
                escaped(layer.scheme),
                layer.fidelity or layer.status,
                escaped(figures_text(layer.figures)),
            )
            for layer in layers[:_MOST_LAYERS]
        )
        yield markdown_table(("Module", "Scheme", "Result", "Figures"), rows)
        yield from _omitted(len(check.layers), min(len(layers), _MOST_LAYERS), "layers")


def _digests(report: Report) -> Iterator[str]:
    for role, subject in subjects_of(report):
        if subject.files:
            yield f"<details><summary>{role}: SHA-256 of each file</summary>"
            rows = [(quoted(name), quoted(digest)) for name, digest in subject.files.items()]
            yield markdown_table(("File", "SHA-256"), rows[:_MOST_FILES])
            yield from _omitted(len(rows), _MOST_FILES, "files")
            yield "</details>"
