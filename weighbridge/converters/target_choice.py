"""Planning a conversion for a runtime: which format, whether the result would load, and what else would."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.like import plan_like
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.planner import make_plan
from weighbridge.converters.quantizing.nearest import placeholder
from weighbridge.converters.writing.output_files import Files, lay_out_files
from weighbridge.formats.adapter import Adapter
from weighbridge.formats.registry import ADAPTERS, writable_formats
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, RefusedError, UnsupportedError, WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.runtimes.registry import find_runtime
from weighbridge.runtimes.verdicts import judge
from weighbridge.verifiers.audit.biases import check_biases
from weighbridge.verifiers.audit.structure import check_structure

_USUAL_SCHEMES = ("w4a16-g128", "w4a16-g64", "w4a16-g32", "fp8", "w8a16-g32")
# The findings of a plan that does less than was asked, or more.
_DEPARTURES = ("left-dense", "activations-added", "fewer-bits")
_MOST_SHOWN = 3


class Planned(NamedTuple):
    """A plan, and its files with placeholders for new codes."""

    plan: Plan
    files: Files


def formats_for(runtime: str) -> list[Adapter]:
    """Those that the runtime reads and we write, in its own order."""
    return [ADAPTERS[name] for name in find_runtime(runtime).formats if name in writable_formats()]


def plan_conversion(
    source: Checkpoint, adapters: list[Adapter], options: ConvertOptions, single_file: bool
) -> Planned:
    """The most faithful plan among those formats. With a runtime, only one that it would load."""
    if options.runtime is None:
        (adapter,) = adapters
        return _planned(source, adapter, options, single_file)
    plans, refusals, ordered = [], [], _in_order(source, adapters, options)
    for adapter in ordered:
        try:
            plans.append(_loadable(source, adapter, options, single_file))
        except (RefusedError, UnsupportedError) as refusal:
            refusals.append(refusal)
            continue
        if _is_unbeatable(plans[-1].plan):
            break
    if not plans:
        ways = _other_ways(source, adapters, options)
        # What stops even the dense form is the cause that every format has.
        cause = refusals[-1 if not ways and ordered[-1].stores_dense_only else 0]
        lead = f"no format takes this to {options.runtime}. The nearest: " if len(refusals) > 1 else ""
        advice = (
            f"What {options.runtime} would run: {', or '.join(ways)}"
            if ways
            else "No other format would help"
        )
        raise RefusedError(f"{lead}{str(cause).rstrip('.')}. {advice}.")
    best = min(plans, key=lambda each: _cost(each.plan))
    if len(adapters) > 1 and source.weights and best.plan.adapter.stores_dense_only:
        message = (
            f"no quantized format takes these weights to {options.runtime} as faithfully, so all are dense"
        )
        fix = "For a smaller model, name a --scheme."
        found = str(refusals[0]) if refusals else None
        best.plan.findings.append(Finding("left-dense", "warning", message, found=found, fix=fix))
    return best


def _planned(source: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Planned:
    part = adapter.part_held(source)
    plan = (plan_like if options.like else make_plan)(part, adapter, options, single_file)
    for name in sorted(part.left_out.keys() - source.left_out.keys()):
        plan.lose(name, part.left_out[name])
    new = {module: placeholder(recipe, adapter, plan.target) for module, recipe in plan.recipes.items()}
    return Planned(plan, lay_out_files(plan, new))


def _loadable(source: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Planned:
    assert options.runtime is not None
    runtime = find_runtime(options.runtime)
    if adapter.name not in runtime.formats:
        raise RefusedError(f"{runtime.name} does not read {adapter.name}")
    planned = _planned(source, adapter, options, single_file)
    model = planned.files.stored.checkpoint
    findings = [
        *judge(planned.files.stored, options.deployment).conversion_findings(runtime.name),
        *check_structure(model, (), is_whole=True),
        *check_biases(model, False, runtime.name),
    ]
    if errors := [str(finding).rstrip(".") for finding in findings if finding.severity == "error"]:
        reasons = ". ".join(errors[:_MOST_SHOWN])
        raise RefusedError(f"{runtime.name} would not run this as {adapter.name}. {reasons}")
    return planned


def _in_order(source: Checkpoint, adapters: list[Adapter], options: ConvertOptions) -> list[Adapter]:
    """The source's own format comes first, and wins a tie."""
    quantizes = options.names_scheme or options.calibration or options.include or options.exclude
    usable = [adapter for adapter in adapters if not (quantizes and adapter.stores_dense_only)] or adapters
    return sorted(usable, key=lambda adapter: (adapter.name != source.format, adapter.stores_dense_only))


def _cost(plan: Plan) -> tuple[float, ...]:
    """Dense is four times the size, so it wins only over a lossy plan."""
    departures = sum(
        each.count for each in plan.findings if each.code in _DEPARTURES and each.severity != "info"
    )
    return (
        plan.fidelity is Fidelity.LOSSY,
        plan.adapter.stores_dense_only,
        len(plan.losses) + departures,
        0 if plan.options.names_scheme else len(plan.recipes),
        plan.fidelity.rank,
        max((step.bound for step in plan.steps.values()), default=0.0),
    )


def _is_unbeatable(plan: Plan) -> bool:
    is_as_asked = not _cost(plan)[2]
    return is_as_asked and (plan.fidelity is Fidelity.EXACT or plan.options.names_scheme)


def _other_ways(source: Checkpoint, tried: list[Adapter], options: ConvertOptions) -> list[str]:
    assert options.runtime is not None
    adapters = formats_for(options.runtime)
    ways = [f"--to {name}" for name in _working(source, (a for a in adapters if a not in tried), options)]
    if not ways:
        lenient = replace(options, exact=False, transform="identity", like=None)
        ways = list(islice(_with_other_schemes(source, [*tried, *adapters], lenient), 1))
        plain = ConvertOptions(runtime=options.runtime, deployment=options.deployment, dtype=options.dtype)
        dense = (adapter for adapter in adapters if adapter.stores_dense_only)
        ways += [f"--to {name} with no other option" for name in _working(source, dense, plain)]
    return ways


def _with_other_schemes(
    source: Checkpoint, adapters: list[Adapter], options: ConvertOptions
) -> Iterator[str]:
    quantized = [adapter for adapter in dict.fromkeys(adapters) if not adapter.stores_dense_only]
    for scheme in _USUAL_SCHEMES:
        for name in _working(source, quantized, replace(options, scheme=scheme, scheme_rules=())):
            yield f"--to {name} --scheme {scheme}"


def _working(source: Checkpoint, adapters: Iterable[Adapter], options: ConvertOptions) -> Iterator[str]:
    for adapter in adapters:
        try:
            _loadable(source, adapter, options, "folder" not in adapter.destinations)
        except WeighbridgeError:
            continue
        yield adapter.name
