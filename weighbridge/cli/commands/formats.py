"""`weighbridge formats`."""

from typing import Annotated

from typer import Option

from weighbridge.cli.output import print_table, say

EXAMPLES = """\b
Examples:
  weighbridge formats
  weighbridge formats --markdown"""

_LEGEND = (
    "exact: every weight is the same number. rounded: the same codes, with scales or dense values rounded.",
    "lossy: new codes, or lost activation quantization; refused without --allow-lossy or --scheme.",
    "A target that always quantizes activations makes a weight-only source lossy too, but needs no flag.",
)


def command(markdown: Annotated[bool, Option("--markdown", help="Print Markdown tables.")] = False) -> None:
    """Show the formats, and what converts to what, how faithfully."""
    for table in tables():
        if markdown:
            print(as_markdown(table))
        else:
            print_table(table)
            say()
    for line in _LEGEND:
        say(line)


def tables() -> list[list[list[str]]]:
    from weighbridge.converters.fidelity_table import survey_table
    from weighbridge.formats.registry import ADAPTERS

    formats = [[a.name, "read, write" if a.writable else "read", a.summary] for a in ADAPTERS.values()]
    return [[["format", "support", "holds"], *formats], survey_table()]


def as_markdown(table: list[list[str]]) -> str:
    header, *rows = table
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
