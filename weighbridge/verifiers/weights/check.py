"""Pairing the tensors of two checkpoints, and adding up the verdicts."""

import math
from collections import Counter
from dataclasses import replace

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import batches
from weighbridge.families import family_of
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.reports.model import Check, Layer, compact_layer
from weighbridge.verifiers.alignment import Items, aligned_items
from weighbridge.verifiers.job import Job, Outcome, skipped
from weighbridge.verifiers.weights.activations import compare_kv_caches, with_activations
from weighbridge.verifiers.weights.borrowed import judge_borrowed
from weighbridge.verifiers.weights.configs import compare_configs
from weighbridge.verifiers.weights.conventions import name_conventions
from weighbridge.verifiers.weights.copies import is_dequantized_copy
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge_all
from weighbridge.verifiers.weights.peers import against_peers, name_swaps
from weighbridge.verifiers.weights.rescaled import RESCALED, rejudge_rescaled

_WEIGHTS_A_TASK = 1 << 25
_LEAST_COST = 1 << 18


def check_weights(job: Job) -> Outcome:
    checkpoint, reference, options = job.checkpoint, job.reference, job.options
    if reference is None:
        return skipped("weights", "there is nothing to compare with: pass --against")
    ours, theirs = aligned_items(checkpoint, reference)
    items = theirs | ours
    # A pattern that selects a module selects its bias too.
    names = [name for name in items if options.selects(name) or options.selects(name.removesuffix(".bias"))]
    names.sort(key=natural_key)
    if not names:
        pattern = options.layers and options.layers.pattern
        raise WeighbridgeError(f"nothing to compare: --layers {pattern!r} matches no module or tensor")
    verdicts = {
        name: _unpaired(name, items[name], checkpoint if name in theirs else reference, job)
        for name in names
        if name not in ours or name not in theirs
    }
    pairs, has_new_codes = _pairs(job, reference, ours, theirs)
    chosen = [pairs[name] for name in names if name in pairs]
    verdicts |= _judge(chosen, job)
    if has_new_codes:
        verdicts |= _in_company(job, pairs, verdicts)
    verdicts |= dict(name_conventions(family_of(checkpoint.config), checkpoint.config, pairs, verdicts))
    for pair in chosen:
        verdicts[pair.name] = with_activations(pair, verdicts[pair.name], not checkpoint.weights)
    for name, reason in (reference.altered | checkpoint.altered).items():
        if name in verdicts and verdicts[name].fidelity and verdicts[name].note != RESCALED:
            verdicts[name] = replace(verdicts[name], fidelity=Fidelity.LOSSY, note=reason)
    unjudged, of_borrowed = judge_borrowed(checkpoint, reference, [pair.name for pair in chosen])
    del pairs, chosen  # the layers take their place in memory

    matrices = {
        name
        for name, item in items.items()
        if len(item.shape) == 2 and name not in checkpoint.tensors and name not in reference.tensors
    }
    layers = [
        _layer(name, items[name], verdicts[name])
        for name in names
        if name in matrices or verdicts[name].fidelity is not Fidelity.EXACT
    ]
    settings = [
        *compare_configs(checkpoint, reference, ours, theirs),
        *compare_kv_caches(checkpoint, reference, options),
    ]
    everything = [*(verdicts[name] for name in names), *settings]
    findings = [finding for verdict in everything for finding in verdict.findings]
    layers, findings = layers + unjudged, findings + of_borrowed
    check = _summarize(layers, len(names) - len(layers), list(verdicts.values()), settings)
    check.layers_total = len(layers) + len(matrices - verdicts.keys())
    fidelity = _fidelity(everything)
    if fidelity is Fidelity.LOSSY and reference.weights:
        check.figures["quantized_reference_layers"] = len(reference.weights)
    return Outcome(check, findings, fidelity)


def _pairs(job: Job, reference: Checkpoint, ours: Items, theirs: Items) -> tuple[dict[str, Pair], bool]:
    """Every pair, selected or not, and whether the checkpoint's codes may have been chosen anew."""
    checkpoint, allow_lossy = job.checkpoint, job.options.allow_lossy
    computed = {name.removesuffix(".weight") for name in checkpoint.derived | reference.derived}
    for side in (checkpoint, reference):
        computed |= {f"{name}.bias" for name, weight in side.weights.items() if weight.output_transform}
    against_dense = [
        (weight, dense)
        for name, weight in checkpoint.weights.items()
        if isinstance(dense := theirs.get(name), Tensor)
        and dense.shape == weight.shape
        and dense.dtype in DENSE_FLOATS
    ]
    is_copy = not allow_lossy and is_dequantized_copy(against_dense)
    pairs = {
        name: Pair(name, item, theirs[name], allow_lossy, name in computed, is_copy, gpu=job.options.device)
        for name, item in ours.items()
        if name in theirs
    }
    return pairs, allow_lossy or (bool(against_dense) and not is_copy)


def _judge(pairs: list[Pair], job: Job) -> dict[str, Verdict]:
    tasks = list(batches(pairs, lambda pair: max(pair.size, _LEAST_COST), _WEIGHTS_A_TASK))
    verdicts: dict[str, Verdict] = {}
    with progress("comparing", sum(map(_stored_bytes, pairs))) as advance:
        for task, results in zip(tasks, job.runner.map(judge_all, tasks), strict=True):
            verdicts.update(zip((pair.name for pair in task), results, strict=True))
            advance(sum(map(_stored_bytes, task)))
    return verdicts


def _in_company(job: Job, pairs: dict[str, Pair], alone: dict[str, Verdict]) -> dict[str, Verdict]:
    """The verdicts once factors that moved between layers are undone, and peers are compared."""
    family = family_of(job.checkpoint.config)
    verdicts = alone | against_peers(family, pairs, alone)
    if failed := {name for name, verdict in verdicts.items() if not verdict.fidelity}:
        undone = rejudge_rescaled(job.checkpoint.config, list(pairs.values()), failed, job.runner)
        verdicts = {name: undone.get(name, verdict) for name, verdict in alone.items()}
        verdicts |= against_peers(family, pairs, verdicts)
    return verdicts | dict(name_swaps(pairs, verdicts))


def _stored_bytes(pair: Pair) -> int:
    return (
        pair.found.codes.rows * pair.found.codes.stream_bytes
        if isinstance(pair.found, Weight)
        else pair.found.nbytes
    )


def _unpaired(name: str, item: Weight | Tensor, lacking: Checkpoint, job: Job) -> Verdict:
    if isinstance(item, Tensor) and any(note.code == "base-missing" for note in lacking.notes):
        raise WeighbridgeError(
            f"{name} cannot be compared: {lacking.origin.label} leaves it to its base model. "
            "Name that with --base, or choose the quantized layers with --layers."
        )
    if lacking is not job.checkpoint:
        message, fix = "the reference has no such tensor", "Check that this is the right reference."
        return Verdict(None, findings=(Finding("tensor-added", "error", message, tensor=name, fix=fix),))
    has_no_room = (
        name.removesuffix(".bias") in job.checkpoint.weights
        and ADAPTERS[job.checkpoint.format].bias_objection()
    )
    accepted = bool(has_no_room) and job.options.allow_lossy
    message = "the reference has this tensor, and the checkpoint does not"
    finding = Finding(
        "tensor-lost", "warning" if accepted else "error", message, tensor=name, fix="Convert it again."
    )
    return Verdict(Fidelity.LOSSY if accepted else None, findings=(finding,), note="missing")


def _layer(name: str, item: Weight | Tensor, verdict: Verdict) -> Layer:
    scheme = str(item.scheme) if isinstance(item, Weight) else item.dtype.lower()
    figures = {key: float(value) if math.isfinite(value) else None for key, value in verdict.figures.items()}
    return compact_layer(name, scheme, verdict.fidelity, figures, verdict.note)


def _fidelity(verdicts: list[Verdict]) -> Fidelity | None:
    fidelities = {verdict.fidelity for verdict in verdicts}
    return None if None in fidelities else Fidelity.worst(*filter(None, fidelities))


def _summarize(
    layers: list[Layer], other_tensors: int, tensors: list[Verdict], settings: list[Verdict]
) -> Check:
    changed = not all(verdict.fidelity for verdict in settings)
    failed = changed or not all(verdict.fidelity for verdict in tensors)
    judged = not layers or any(layer.status != "skipped" for layer in layers)
    summary = summary_of(layers, other_tensors)
    if not (failed or judged):
        summary = "the selected layers were all taken from the reference"
    return Check(
        name="weights",
        status="failed" if failed else "passed" if judged else "skipped",
        summary=f"{summary}; the config or the KV cache differs" if changed else summary,
        figures=worst_figures(layers) | {"other_tensors": other_tensors},
        layers=layers,
    )


def worst_figures(layers: list[Layer]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    for key in ("relative_error", "max_error"):
        values = [layer.figures[key] for layer in layers if key in layer.figures]
        if values:
            figures[key] = None if None in values else max(value or 0.0 for value in values)
    return figures


def summary_of(layers: list[Layer], other_tensors: int) -> str:
    counts = Counter(str(layer.fidelity or layer.status) for layer in layers)
    parts = [f"{counts[kind]:,} {kind}" for kind in ("failed", "skipped", *Fidelity) if counts[kind]]
    text = f"{len(layers):,} layers: {', '.join(parts)}" if layers else "no layers"
    if error := worst_figures(layers).get("relative_error"):
        text += f"; relative error up to {error:.2g}"
    return f"{text}; {other_tensors:,} other tensors exact" if other_tensors else text
