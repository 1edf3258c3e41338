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
)


def command(markdown: Annotated[bool, Option("--markdown", help="Print the tables as Markdown.")] = False) -> None:
    """Show the formats, and what converts to what, how faithfully."""
    from weighbridge.converters.survey import survey_table
    from weighbridge.formats.registry import ADAPTERS

    formats = [[a.name, "read, write" if a.writable else "read", a.summary] for a in ADAPTERS.values()]
    for header, *rows in ([["format", "support", "holds"], *formats], survey_table()):
        if markdown:
            for row in (header, ["---"] * len(header), *rows):
                say(f"| {' | '.join(row)} |")
        else:
            print_table([header, *rows])
        say()
    for line in _LEGEND:
        say(line)
