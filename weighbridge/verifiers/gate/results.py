"""Whether a report's checks, findings and figures meet a policy."""

import math
from collections.abc import Iterator

from weighbridge.formats.registry import is_always_quantized
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity, bits_in
from weighbridge.reports.model import Check, Report
from weighbridge.reports.wording import figure_text
from weighbridge.verifiers.audit.structure import STRUCTURE_CODES
from weighbridge.verifiers.gate.baseline import cache_digests
from weighbridge.verifiers.gate.file_hashes import VERIFY_AGAIN
from weighbridge.verifiers.gate.policy import CheckName, Limit, Limits, Policy
from weighbridge.verifiers.gate.reference import judge_reference

_DENSE_BITS = 16
_FEWEST_TOKENS = 100


def judge_report(report: Report, policy: Policy, if_lossy: str) -> Iterator[Finding]:
    """`if_lossy` says what to do where the policy rejects new codes."""
    yield from _judge_results(report, policy)
    by_bits = policy.limits_for(bits := _narrowest_bits(report))
    if policy.limits_by_bits and by_bits is None:
        message = f"the checkpoint has codes of {bits} bits, and the policy has no limits for so few"
        yield Finding("scheme-unlimited", "error", message, fix=f"Add a table [limits_by_bits.{bits}].")
    for name in policy.demanded_checks:
        yield from _judge_check(name, report, policy, [policy.limits, by_bits or {}], if_lossy)
    codes = {finding.code for finding in report.findings}
    for waiver in policy.waivers:
        if waiver.code not in codes:
            message = "the policy waives a code that the report does not have"
            yield Finding("waiver-unused", "warning", message, tensor=waiver.code, fix="Remove the waiver.")


def doubts_about_quality(report: Report, policy: Policy) -> Iterator[Finding]:
    """Where a policy judges new codes by a model check that says little about them."""
    model = report.check("model")
    if not policy.limits_by_bits or model is None or model.status != "passed":
        return
    kv = report.check("kv")
    if cache_digests(report) and (kv is None or kv.status == "skipped"):
        cause, fix = "the sidecar's KV cache was not measured", "Verify it again, with kv among the --checks."
    elif _narrowest_bits(report) < _DENSE_BITS and report.fidelity in (Fidelity.EXACT, Fidelity.ROUNDED):
        cause, fix = "the reference has the same codes", "Verify it against the dense original."
    elif _has_quantized_reference(report):
        cause, fix = "the reference is quantized too", "Verify it against the dense original."
    elif any(finding.code == "tokenizer-absent" for finding in report.findings):
        cause, fix = "the models ran on random tokens", "Verify it again, with a tokenizer and a --text."
    elif (model.figures.get("tokens") or 0) < _FEWEST_TOKENS:
        cause, fix = f"the models ran on under {_FEWEST_TOKENS} tokens", "Verify it on a longer text."
    else:
        return
    message = f"{cause}, so the figures do not show what quantizing cost"
    yield Finding("quality-unmeasured", "warning", message, fix=fix)


def _has_quantized_reference(report: Report) -> bool:
    """A report of 0.1.0 has only the format to go by."""
    weights = report.check("weights")
    if weights and weights.figures.get("quantized_reference_layers"):
        return True
    return report.reference is not None and is_always_quantized(report.reference.format)


def _narrowest_bits(report: Report) -> int:
    """Codes that the reference has too cost nothing against it, so new ones count first.

    A format may store codes wider than their quantizer chose them.
    """
    layers = [
        layer for check in report.checks if check.name in ("weights", "forward") for layer in check.layers
    ]
    new = [layer for layer in layers if layer.fidelity == Fidelity.LOSSY]
    widths = [int(layer.figures.get("chosen_bits") or 0) or bits_in(layer.scheme) for layer in new or layers]
    return min(filter(None, widths), default=_DENSE_BITS)


def _judge_results(report: Report, policy: Policy) -> Iterator[Finding]:
    """Whatever failed counts, required or not."""
    waived = {waiver.code for waiver in policy.waivers}
    grave = ("error", "warning") if policy.fail_on_warnings else ("error",)
    for finding in report.findings:
        if finding.code in waived:
            continue
        if finding.severity in grave:
            message = f"the report has the {finding.severity} {finding.code}: {finding.message}"
            fix = finding.fix or "Mend it, or waive its code in the policy."
            yield Finding(
                "finding-not-waived",
                "error",
                message,
                finding.file,
                finding.tensor,
                fix=fix,
                count=finding.count,
            )
        elif report.command == "convert" and finding.code in STRUCTURE_CODES:
            message = f"the model may not fit its config, which `convert` only warns of: {finding.code}"
            fix = "Gate on a report of `weighbridge verify`, which says whether it is an error."
            yield Finding("structure-unproven", "error", message, None, finding.tensor, fix=fix)
    errors = {finding.code for finding in report.findings if finding.severity == "error"}
    failed = [check for check in report.checks if check.status == "failed" or _failed_layers(check)]
    for check in failed:
        # Audits fail only through their findings. No waiver makes up for a failed measurement.
        if not (check.name.startswith(("audit", "sidecar-")) and errors and errors <= waived):
            yield Finding("check-failed", "error", f"the {check.name} check failed", found=check.summary)
    if not report.passed and not failed and not errors:
        yield Finding("check-failed", "error", "the report's verdict is fail", fix=VERIFY_AGAIN)


def _failed_layers(check: Check) -> bool:
    return any(layer.status == "failed" for layer in check.layers)


def _judge_check(
    name: CheckName, report: Report, policy: Policy, limits: list[Limits], if_lossy: str
) -> Iterator[Finding]:
    ran = [check for check in report.checks if check.name == name and check.status != "skipped"]
    if name == "weights":
        yield from judge_reference(report)
    if not ran:
        reason = check.summary if (check := report.check(name)) else "it is not in the report"
        fix = if_lossy if name == "model" and report.fidelity == Fidelity.LOSSY else _verify_for(policy)
        yield Finding(
            "check-missing", "error", f"the required {name} check did not run", found=reason, fix=fix
        )
        return
    if backend := policy.backends.get(name):
        backends = [check.backend or "none" for check in ran]
        if backend.lower() not in map(str.lower, backends):
            message = f"the {name} check ran on another backend"
            yield Finding(
                "backend-wrong", "error", message, None, None, backend, ", ".join(backends), VERIFY_AGAIN
            )
    for check in ran:
        yield from _judge_coverage(report, check, policy.min_coverage.get(name, 1.0))
        for table in limits:
            yield from _judge_figures(check, table.get(name, {}))
        if name == "weights" and check.status == "passed":
            yield from _judge_fidelity(report, check, Fidelity(policy.min_fidelity), if_lossy)


def _verify_for(policy: Policy) -> str:
    """`verify` leaves some checks out unless they are named. A sidecar's checks are part of the audit."""
    checks = dict.fromkeys(
        "audit" if name.startswith("sidecar-") else name for name in policy.demanded_checks
    )
    options = f"--checks {','.join(checks)}" + " --runtime NAME" * ("serve" in checks)
    return f"Run `weighbridge verify PATH --against REF {options} --report FILE.json`."


def _judge_fidelity(report: Report, check: Check, least: Fidelity, if_lossy: str) -> Iterator[Finding]:
    layers = (layer.fidelity for layer in check.layers if layer.fidelity)
    fidelity = report.fidelity and Fidelity.worst(report.fidelity, *layers)
    if fidelity is None or fidelity.rank > least.rank:
        message = "the weights are less faithful to the reference than the policy demands"
        fix = (
            if_lossy if fidelity == Fidelity.LOSSY else "Convert it again, or lower min_fidelity in a policy."
        )
        expected, found = f"{least} or better", str(fidelity or "none")
        yield Finding("fidelity-too-low", "error", message, None, None, expected, found, fix)


def _judge_coverage(report: Report, check: Check, least: float) -> Iterator[Finding]:
    judged = len({layer.module for layer in check.layers if layer.status != "skipped"})
    total = max(check.layers_total, judged)
    is_short, found = bool(total) and judged / total < least, f"{judged:,} of {total:,}"
    if check.name == "weights" and not is_short:
        left_out = sum(finding.count for finding in report.findings if finding.code == "tensor-unselected")
        if left_out and (least == 1 or not total):
            is_short, found = True, f"all but {left_out:,} tensors"
        else:  # two dense models that are equal have tensors, and no layers
            is_short = not (judged and check.layers_total) and not check.figures.get("other_tensors")
    if is_short:
        message = f"the {check.name} check judged too few layers"
        fix = "Run it without --layers, or lower min_coverage in a policy."
        yield Finding("coverage-too-low", "error", message, None, None, f"{100 * least:g}%", found, fix)


def _judge_figures(check: Check, limits: dict[str, Limit]) -> Iterator[Finding]:
    layers = [(layer.module, layer.figures) for layer in check.layers if layer.status != "skipped"]
    for name in dict.fromkeys(
        [*limits, *check.figures, *(name for _, figures in layers for name in figures)]
    ):
        limit = limits.get(name)
        by_layer = any(name in figures for _, figures in layers)
        values: list[tuple[str | None, float | None]] = [
            (module, figures.get(name))
            for module, figures in layers
            if name in figures or (limit and by_layer)
        ]
        if name in check.figures or not by_layer:
            values.append((None, check.figures.get(name)))
        for module, value in values:
            if value is None or not math.isfinite(value):
                message = f"the figure {name} of the {check.name} check is missing or not finite"
                known = f"The check has: {', '.join(check.figures) or 'no figures'}."
                yield Finding("figure-missing", "error", message, tensor=module, fix=known)
            elif limit and (bound := _broken_bound(limit, value)):
                message = f"the figure {name} of the {check.name} check is past its limit"
                yield Finding("figure-past-limit", "error", message, None, module, bound, figure_text(value))


def _broken_bound(limit: Limit, value: float) -> str | None:
    if limit.max is not None and value > limit.max:
        return f"at most {limit.max:g}"
    return f"at least {limit.min:g}" if limit.min is not None and value < limit.min else None
