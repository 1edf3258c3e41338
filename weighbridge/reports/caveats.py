"""What a verdict must say in the same breath."""

from collections.abc import Iterable

from weighbridge.ir.findings import Finding


def verdict_caveat(findings: Iterable[Finding]) -> str:
    """Text to follow the verdict, if it is about a copy that may not be the revision that was asked for."""
    copies = [
        copy
        for finding in findings
        if finding.code == "hub-unreachable" and finding.found
        for copy in (finding.found, *finding.examples)
    ]
    if not copies:
        return ""
    return f", from the cached {' and '.join(copies)}, which may not be the revision asked for"
