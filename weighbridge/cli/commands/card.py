"""`weighbridge card`."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from weighbridge.cli.output import FAILED, print_error, say
from weighbridge.ir.findings import RefusedError

EXAMPLES = """\b
Examples:
  weighbridge card report.json
  weighbridge card report.json --base-model org/model --repo me/model-w4 --into ./model-w4/README.md

A report that did not pass gives no card, and exits with 1."""


def command(
    report: Annotated[str, Argument(metavar="REPORT", help="A JSON report, or a release that holds one.")],
    base_model: Annotated[
        str | None,
        Option(metavar="ID", help="The original's Hub id. Default: the one that the report knows."),
    ] = None,
    repo: Annotated[
        str | None,
        Option(metavar="ID", help="The Hub id that the model will have, for the command to serve it."),
    ] = None,
    into: Annotated[
        str | None,
        Option(metavar="README", help="Update this file, and keep its text. Default: print the card."),
    ] = None,
) -> None:
    """Write a model card's metadata and a section with what a report measured."""
    from weighbridge.cards.card import card
    from weighbridge.cards.front_matter import Card

    try:
        text = card(report, base_model=base_model, repo=repo, into=into)
    except RefusedError as refusal:
        print_error(f"{report}: {refusal}")
        raise Exit(FAILED) from None
    if into is None:
        sys.stdout.buffer.write(text.encode())
    else:
        say(f"wrote {into}", sys.stderr)
    if "base_model" not in Card.parse(text, report).metadata:
        say("warning: the report does not know the original's Hub id. Name it with --base-model.", sys.stderr)
