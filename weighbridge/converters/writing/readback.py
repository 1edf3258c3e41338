"""Reading a conversion's output back through the target's reader, before it is published."""

from dataclasses import replace
from functools import partial

from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quantizing.rounded import without_rounding_again
from weighbridge.execution.runner import Runner, batches
from weighbridge.execution.slots import taking_turns
from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.registry import read_checkpoint
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded
from weighbridge.reports.model import Layer
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.storage.source import Source, open_source
from weighbridge.verifiers.audit.structure import STRUCTURE_CODES, check_structure
from weighbridge.verifiers.job import CheckOptions, Job, Outcome

READ_BACK = ("audit", "weights")
_WEIGHTS_A_TASK, _LEAST_COST = 1 << 25, 1 << 18


def open_written(output: Origin) -> Source:
    source = open_source(output.root, faults=[])
    source.origin = replace(source.origin, label=output.label)
    return source


def read_written(plan: Plan, model: Checkpoint, source: Source, runner: Runner) -> Job:
    """What the target's reader makes of `source`, beside what it should find. `model` is what was written."""
    base = _as_base(model) if plan.target.single_file else None
    written = read_checkpoint(
        source, ReadOptions(lambda _: base, base_biases=False, compared_config=model.config)
    )
    return Job(source, replace(written, altered={}), _expected(plan, model), runner=runner)


def read_back(plan: Plan, job: Job) -> list[Outcome]:
    """The audit of the written files, and their comparison with the source."""
    # The checks are imported only now, when the writer is already at work.
    from weighbridge.verifiers.audit.audit import audit_checks
    from weighbridge.verifiers.weights.side_weights import with_side_weights

    runtime, deployment = plan.options.runtime, plan.options.deployment
    options = CheckOptions(
        runtime=runtime,
        gpu=runtime and deployment.gpu.name,
        tensor_parallel=deployment.tensor_parallel,
        dry_load=False,
    )
    # Both go through the shards in order, so together they find each in the page cache.
    with job.runner.beside(partial(audit_checks, replace(job, reference=None, options=options))) as audited:
        comparison, audits = _compare(plan, job), audited()
    for audit in audits:  # the plan has said what it assumed
        audit.findings[:] = [finding for finding in audit.findings if finding.code != "family-unknown"]
    # A runtime cannot load a part of a model.
    if not runtime and not _spoils_structure(plan.source, audits):
        audits = list(map(_excuse_the_source, audits))
    return [*audits, with_side_weights(job, comparison)]


def _spoils_structure(source: Checkpoint, audits: list[Outcome]) -> bool:
    """The comparison takes every layout of experts for the same, so it would not show a wrong one."""
    faults = {each.code for audit in audits for each in audit.findings if each.severity == "error"}
    return not faults.isdisjoint(("expert-missing", "module-missing")) and not any(
        finding.severity == "error" for finding in check_structure(source, (), True)
    )


def _excuse_the_source(audit: Outcome) -> Outcome:
    """A part of a model converts faithfully to a part of a model. The comparison shows if we lost more.

    The gate still fails on these findings.
    """
    findings = [
        replace(finding, severity="warning") if finding.code in STRUCTURE_CODES else finding
        for finding in audit.findings
    ]
    if audit.check.status != "failed" or any(finding.severity == "error" for finding in findings):
        return audit
    update = {
        "status": "passed",
        "summary": "the files are sound, but as in the source they do not fit the config",
    }
    return Outcome(
        audit.check.model_copy(update=update | {"figures": audit.check.figures | {"errors": 0}}), findings
    )


def _as_base(model: Checkpoint) -> Checkpoint:
    """The dense model from which a single file would take what it lacks."""
    decoded = {f"{module}.weight": Decoded(weight, model.dtype) for module, weight in model.weights.items()}
    return replace(
        model, format="dense", weights={}, tensors=model.tensors | decoded, derived=set(), left_out={}
    )


def _expected(plan: Plan, model: Checkpoint) -> Checkpoint:
    """The source, with the changes that the user agreed to, and no others."""
    source, weights = plan.source, {}
    for module, weight in source.weights.items():
        planned = model.weights.get(module)
        is_lossy = plan.steps[module].fidelity is Fidelity.LOSSY
        # Activation quantization may be added with a warning, but not lost or changed.
        changes = (
            planned is None or is_lossy or (planned.scheme.activations and not weight.scheme.activations)
        )
        weights[module] = _with_activations_of(planned, weight) if changes else weight
    for module in plan.uncalibrated:
        weights[module] = _with_activations_of(model.weights[module], weights[module])
    weights |= {
        module: replace(model.weights[module], transposed=recipe.transposed)
        for module, recipe in plan.recipes.items()
    }
    gone = {f"{module}.weight" for module in plan.recipes} | (model.left_out.keys() - model.tensors.keys())
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in gone}
    for bias in tensors.keys() & {f"{module}.bias" for module in plan.recipes}:
        tensors[bias] = source.effective_tensor(bias)
    kv_cache = source.kv_cache if model.kv_cache else None
    return replace(
        source, weights=weights, tensors=tensors, kv_cache=kv_cache, derived=model.derived, altered={}
    )


def _with_activations_of(planned: Weight | None, weight: Weight) -> Weight:
    inputs, outputs = (
        (planned.scheme.activations, planned.scheme.output_activations) if planned else (None, None)
    )
    if not (inputs or outputs or weight.scheme.activations or weight.scheme.output_activations):
        return weight
    return replace(
        weight,
        scheme=replace(weight.scheme, activations=inputs, output_activations=outputs),
        input_scale=planned.input_scale if planned else None,
        output_scale=planned.output_scale if planned else None,
    )


def _compare(plan: Plan, job: Job) -> Outcome:
    from weighbridge.verifiers.weights.check import check_weights, summary_of, worst_figures

    arrived = check_weights(_with_rounded_codes_recognized(plan, job))
    layers = {layer.module: layer for layer in arrived.check.layers}
    findings, passed = list(arrived.findings), arrived.check.status == "passed"
    if plan.recipes and passed:
        errors = check_weights(_new_codes_against_source(plan, job))
        layers |= {layer.module: layer for layer in errors.check.layers}
        findings += errors.findings
        passed = errors.check.status == "passed"
    for module, step in plan.steps.items():
        if step.fidelity is Fidelity.LOSSY and module in layers and layers[module].fidelity:
            layers[module] = layers[module].model_copy(update={"fidelity": step.fidelity, "note": step.note})
    message = "the layer changed more than was planned"
    unplanned = [
        Finding("not-exact", "error", message, tensor=name)
        for name, layer in layers.items()
        if _is_worse_than_planned(plan, layer)
    ]
    findings, passed = findings + unplanned, passed and not unplanned
    merged = list(layers.values())
    update = {
        "status": "passed" if passed else "failed",
        "summary": summary_of(merged, int(arrived.check.figures["other_tensors"] or 0)),
        "figures": arrived.check.figures | worst_figures(merged),
        "layers": merged,
    }
    fidelity = Fidelity.LOSSY if plan.fidelity is Fidelity.LOSSY else arrived.fidelity
    return Outcome(arrived.check.model_copy(update=update), findings, fidelity if passed else None)


def _with_rounded_codes_recognized(plan: Plan, job: Job) -> Job:
    """Spares the comparison a second rounding. A cluster's workers keep their checksums to themselves."""
    expected, found = job.reference, job.checkpoint.weights
    if expected is None or job.runner.is_remote or not plan.recipes:
        return job
    pairs = [(module, expected.weights[module], found[module]) for module in plan.recipes if module in found]
    tasks = batches(pairs, lambda pair: max(pair[1].size, _LEAST_COST), _WEIGHTS_A_TASK)
    weights = dict(expected.weights)
    for recognized in job.runner.map(_recognize, tasks):
        weights |= recognized
    return replace(job, reference=replace(expected, weights=weights))


def _recognize(pairs: list[tuple[str, Weight, Weight]]) -> dict[str, Weight]:
    with taking_turns([planned.size for _, planned, _ in pairs]), reading_ahead():
        return {module: without_rounding_again(planned, found) for module, planned, found in pairs}


def _is_worse_than_planned(plan: Plan, layer: Layer) -> bool:
    if layer.fidelity is Fidelity.LOSSY:
        step = plan.steps.get(layer.module)
        return step is None or step.fidelity is not Fidelity.LOSSY
    return plan.options.exact and layer.fidelity is Fidelity.ROUNDED


def _new_codes_against_source(plan: Plan, job: Job) -> Job:
    weights = {module: replace(job.checkpoint.weights[module], transposed=None) for module in plan.recipes}
    sources = {f"{module}.weight": recipe.source for module, recipe in plan.recipes.items()}
    found = replace(
        job.checkpoint, weights=weights, tensors={}, kv_cache=None, config={"tie_word_embeddings": False}
    )
    wanted = replace(found, weights={}, tensors=sources, derived=set())
    options = CheckOptions(allow_lossy=True, device=plan.options.device)
    return replace(job, checkpoint=found, reference=wanted, options=options)
