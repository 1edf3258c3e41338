"""`weighbridge gate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from weighbridge.cli.output import FAILED, print_findings, say
from weighbridge.reports.caveats import verdict_caveat

EXAMPLES = """\b
Examples:
  weighbridge gate report.json --checkpoint ./model
  weighbridge gate report.json --checkpoint ./model --policy release.toml

Without a policy it demands a passed audit, every layer's weights `rounded` or better against a reference,
and unchanged files. `weighbridge schema policy` lists the keys of a policy."""


def command(
    report: Annotated[Path, Argument(metavar="REPORT", help="A JSON report of convert, verify or audit.")],
    checkpoint: Annotated[str, Option(metavar="PATH", help="The checkpoint that is about to be released.")],
    policy: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of demands.")] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The base of a state dict or a package. Default: the report's."),
    ] = None,
) -> None:
    """Pass only if a report meets a policy, and the checkpoint has not changed since."""
    from weighbridge.verifiers.gate.gate import gate

    result = gate(report, checkpoint, policy=policy, base=base)
    for waiver in result.waived:
        say(f"waived [{waiver.code}] {waiver.reason}")
    print_findings(result.findings)
    evidence = f"required: {', '.join(result.checks)}; files hashed: {result.files_compared:,}"
    verdict = f"{'PASS' if result.passed else 'FAIL'}: gate on {checkpoint} ({evidence})"
    say(verdict + verdict_caveat(result.findings))
    raise Exit(0 if result.passed else FAILED)
