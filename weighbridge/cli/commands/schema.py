"""`weighbridge schema`."""

from typing import Annotated

from typer import Argument

EXAMPLES = """\b
Examples:
  weighbridge schema
  weighbridge schema report > report.schema.json"""


def command(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Without a name, the names are listed.")
    ] = None,
) -> None:
    """Print the JSON Schema of a report, a policy, a provenance file or a sidecar."""
    from weighbridge.verifiers.json_schemas import SCHEMAS, schema_text

    print("\n".join(SCHEMAS) if name is None else schema_text(name).rstrip())
