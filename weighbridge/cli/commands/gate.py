"""`weighbridge gate`."""

from typing import Annotated

from typer import Argument, Exit, Option

from weighbridge.cli.options import completing
from weighbridge.cli.output import FAILED, print_findings, print_table, say
from weighbridge.reports.caveats import verdict_caveat

EXAMPLES = """\b
Examples:
  weighbridge gate report.json --checkpoint ./model
  weighbridge gate report.json --checkpoint ./model --policy quantized --baseline last.json
  weighbridge gate org/model --policy quantized
  weighbridge gate --print-policy quantized > release.toml

Without a policy it demands a passed audit, every layer's weights `rounded` or better against a reference,
and unchanged files. `weighbridge schema policy` lists the keys of a policy."""


def _print_policy(name: str | None) -> None:
    if name is not None:
        from weighbridge.verifiers.gate.documents import built_in_policy

        for line in built_in_policy(name).read_text(encoding="utf-8").splitlines():
            say(line)
        raise Exit


def command(
    report: Annotated[
        str,
        Argument(
            metavar="REPORT",
            help="A JSON report of convert, verify or audit; or a folder or a Hub id with one inside.",
        ),
    ],
    checkpoint: Annotated[
        str | None,
        Option(metavar="PATH", help="The checkpoint to release. Default: the one that holds the report."),
    ] = None,
    policy: Annotated[
        str | None,
        Option(
            metavar="FILE|quantized",
            help="A TOML file of demands, or the built-in policy for a newly quantized model.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="REPORT", help="Fail if worse than this report, or the one in this folder or Hub id."),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The dense model that a .pt file needs. Default: the report's."),
    ] = None,
    print_policy: Annotated[
        str | None,
        Option(
            metavar="quantized",
            help="Print a built-in policy, as a file to start from.",
            is_eager=True,
            callback=_print_policy,
            autocompletion=completing("quantized"),
        ),
    ] = None,
) -> None:
    """Pass only if a report meets a policy, and the checkpoint has not changed since."""
    from weighbridge.reports.wording import figure_text
    from weighbridge.verifiers.gate.gate import gate

    result = gate(report, checkpoint, policy=policy, base=base, baseline=baseline)
    if result.report_found:
        say(f"report: {result.report_found}")
    if result.moves:
        rows = [("figure", "baseline", "now", "noise", "")]
        for move in result.moves:
            noise = "" if move.noise is None else figure_text(move.noise)
            rows.append((move.figure, figure_text(move.baseline), figure_text(move.now), noise, move.verdict))
        print_table(rows)
    for waiver in result.waived:
        say(f"waived [{waiver.code}] {waiver.reason}")
    print_findings(result.findings)
    evidence = f"required: {', '.join(result.checks)}; files hashed: {result.files_compared:,}"
    if result.hub_commit:
        evidence += f"; commit {result.hub_commit}"
    verdict = f"{'PASS' if result.passed else 'FAIL'}: gate on {checkpoint or report} ({evidence})"
    say(verdict + verdict_caveat(result.findings))
    raise Exit(0 if result.passed else FAILED)
