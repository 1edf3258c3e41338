"""A conversion's plan, as a check of its report."""

from collections import Counter
from dataclasses import replace

from weighbridge.converters.planning.plan import Plan, Step
from weighbridge.converters.writing.output_files import Files
from weighbridge.execution.progress import size_text
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check, Layer, compact_layer
from weighbridge.runtimes.verdicts import judge
from weighbridge.verifiers.job import Outcome


def plan_outcome(plan: Plan, written: Files, with_layers: bool) -> Outcome:
    """`with_layers` lists each module's planned fidelity, for a run that will measure none."""
    counts = Counter(step.fidelity for step in plan.steps.values())
    bound = max((step.bound for step in plan.steps.values()), default=0.0)
    changes = (
        ", ".join(f"{counts[kind]:,} {kind}" for kind in Fidelity if counts[kind]) or "tensors are copied"
    )
    if bound:
        changes += f" (rounding changes a weight by up to {bound:.2g})"
    layers = [_planned_layer(*entry) for entry in plan.steps.items()] if with_layers else []
    runtime, verdicts = plan.options.runtime, judge(written.stored, plan.options.deployment)
    of_runtimes, loading = verdicts.conversion_findings(runtime), verdicts.loading
    if runtime is None:
        changes += (
            f"; should load in {', '.join(loading)}" if loading else "; no known runtime should load it"
        )
    check = Check(
        name="plan",
        status="failed" if any(finding.severity == "error" for finding in of_runtimes) else "passed",
        backend=runtime,
        summary=f"{plan.source.format} to {plan.adapter.name}, {size_text(written.size)}: {changes}",
        layers_total=len(layers),
        figures={"bound": bound, "bytes": written.size},
        layers=layers,
    )
    losses = [Finding("lossy-conversion", "warning", loss.reason, tensor=loss.module) for loss in plan.losses]
    findings = [*losses, *plan.findings, *written.findings, *of_runtimes]
    return Outcome(check, [*findings, *map(_inherited, plan.source.notes)])


def _planned_layer(name: str, step: Step) -> Layer:
    return compact_layer(name, step.scheme, step.fidelity, {"bound": float(step.bound)}, step.note)


def _inherited(note: Finding) -> Finding:
    """What is wrong with the source's config is not carried over, and no reason to fail."""
    if note.severity != "error":
        return note
    return replace(note, severity="warning", message=f"in the source, {note.message}", fix=None)
