"""Pairing the tensors of two checkpoints, and adding up the verdicts."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import batches
from weighbridge.formats.naming import HEAD, dense_matrices
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.modules import is_embedding, natural_key
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.reports.model import Check, Layer, Status
from weighbridge.verifiers.job import Job, Outcome, skipped
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge, judge_all
from weighbridge.verifiers.weights.rescaled import find_rescaled

_WEIGHTS_A_TASK = 1 << 25
_LEAST_COST = 1 << 18
_RESCALED = "rescaled with the norm before it, as by AWQ or SmoothQuant, so it cannot be judged alone"

Items = dict[str, Weight | Tensor]


def check_weights(job: Job) -> Outcome:
    checkpoint, reference, options = job.checkpoint, job.reference, job.options
    if reference is None:
        return skipped("weights", "there is nothing to compare with: pass --against")
    ours, theirs = _items(checkpoint), _items(reference)
    _tie_heads(checkpoint, reference, ours, theirs)
    matrices = {
        *checkpoint.weights,
        *reference.weights,
        *dense_matrices(checkpoint),
        *dense_matrices(reference),
    }
    names = [name for name in sorted(ours.keys() | theirs.keys(), key=natural_key) if options.selects(name)]
    if not names:
        pattern = options.layers and options.layers.pattern
        raise WeighbridgeError(f"nothing to compare: --layers {pattern!r} matches no module or tensor")
    computed = {name.removesuffix(".weight") for name in checkpoint.derived | reference.derived}
    computed |= {
        f"{name}.bias"
        for side in (checkpoint, reference)
        for name, w in side.weights.items()
        if w.output_transform
    }
    pairs = [
        Pair(name, ours[name], theirs[name], options.allow_lossy, name in computed)
        for name in names
        if name in ours and name in theirs
    ]
    verdicts = {
        name: _unpaired(name, name in ours, job) for name in names if name not in ours or name not in theirs
    }
    verdicts |= _judge(pairs, job)
    judges_new_codes = options.allow_lossy or any(
        isinstance(p.found, Weight) and isinstance(p.wanted, Tensor) for p in pairs
    )
    rescaled = find_rescaled(pairs, verdicts, job.runner) if judges_new_codes else set()
    for name in rescaled:
        fix = "Use --checks model for this checkpoint."
        finding = Finding("weights-rescaled", "warning", _RESCALED, tensor=name, fix=fix)
        verdicts[name] = Verdict(Fidelity.LOSSY, findings=(finding,), note=_RESCALED)
    for name, reason in (reference.altered | checkpoint.altered).items():
        if name in verdicts and verdicts[name].fidelity:
            verdicts[name] = replace(verdicts[name], fidelity=Fidelity.LOSSY, note=reason)
    overall = list(_whole_model(checkpoint, reference, options.allow_lossy)) if options.layers is None else []

    layers = [
        _layer(name, ours.get(name) or theirs[name], verdicts[name], name in rescaled)
        for name in names
        if name in matrices or verdicts[name].fidelity is not Fidelity.EXACT
    ]
    everything = [*(verdicts[name] for name in names), *overall]
    total = len(layers) + sum(not options.selects(name) for name in matrices)
    findings = [finding for verdict in everything for finding in verdict.findings]
    return Outcome(
        _summarize(layers, total, len(names) - len(layers), everything), findings, _fidelity(everything)
    )


def _items(checkpoint: Checkpoint) -> Items:
    """Matrices by module, and all other tensors by their own names."""
    modules = {f"{module}.weight": module for module in dense_matrices(checkpoint)}
    tensors = {modules.get(name, name): checkpoint.effective_tensor(name) for name in checkpoint.tensors}
    return {**tensors, **checkpoint.weights}


def _tie_heads(checkpoint: Checkpoint, reference: Checkpoint, ours: Items, theirs: Items) -> None:
    """A head that is tied to the embedding may be stored, or not."""
    for side, items, other in ((checkpoint, ours, theirs), (reference, theirs, ours)):
        tied = side.config.get(
            "tie_word_embeddings", text_config(side.config).get("tie_word_embeddings", True)
        )
        if tied and HEAD in other and HEAD not in items:
            embeddings = [
                item for name, item in items.items() if is_embedding(name) and item.shape == other[HEAD].shape
            ]
            if len(embeddings) == 1:
                items[HEAD] = embeddings[0]


def _judge(pairs: list[Pair], job: Job) -> dict[str, Verdict]:
    tasks = list(batches(pairs, lambda pair: max(pair.size, _LEAST_COST), _WEIGHTS_A_TASK))
    verdicts: dict[str, Verdict] = {}
    with progress("comparing", sum(map(_stored_bytes, pairs))) as advance:
        for task, results in zip(tasks, job.runner.map(judge_all, tasks), strict=True):
            verdicts.update(zip((pair.name for pair in task), results, strict=True))
            advance(sum(map(_stored_bytes, task)))
    return verdicts


def _stored_bytes(pair: Pair) -> int:
    return (
        pair.found.codes.rows * pair.found.codes.stream_bytes
        if isinstance(pair.found, Weight)
        else pair.found.nbytes
    )


def _unpaired(name: str, is_extra: bool, job: Job) -> Verdict:
    if is_extra:
        fix = "Check that this is the right reference."
        return Verdict(
            None,
            findings=(
                Finding("tensor-added", "error", "the reference has no such tensor", tensor=name, fix=fix),
            ),
        )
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


def _whole_model(checkpoint: Checkpoint, reference: Checkpoint, allow_lossy: bool) -> Iterator[Verdict]:
    """What belongs to no one module."""
    # A dense model cannot quantize anything at run time, and whoever asked for one knows that.
    dropped = Fidelity.LOSSY if checkpoint.weights else Fidelity.EXACT
    for name, weight in reference.weights.items():
        if weight.scheme.activations and name not in checkpoint.weights:
            message = "the reference quantizes this layer's activations, and the dense layer does not"
            yield Verdict(dropped, findings=(Finding("activations-differ", "warning", message, tensor=name),))
    ours, theirs = checkpoint.kv_cache, reference.kv_cache
    if ours is None or theirs is None or ours.scheme != theirs.scheme:
        if ours or theirs:
            shown = [str((side and side.scheme) or "none") for side in (theirs, ours)]
            message = "the KV cache is not quantized as in the reference"
            finding = Finding("kv-cache-differs", "warning", message, expected=shown[0], found=shown[1])
            yield Verdict(dropped if theirs else Fidelity.EXACT, findings=(finding,))
        return
    for name in sorted(ours.tensors.keys() | theirs.tensors.keys(), key=natural_key):
        found, wanted = ours.tensors.get(name), theirs.tensors.get(name)
        if (
            found
            and wanted
            and judge(Pair(name, found.reshape(found.size), wanted.reshape(wanted.size))).fidelity
        ):
            continue
        message = "this KV-cache scale is missing, added or changed"
        finding = Finding("kv-cache-differs", "warning" if allow_lossy else "error", message, tensor=name)
        yield Verdict(Fidelity.LOSSY if allow_lossy else None, findings=(finding,))


def _layer(name: str, item: Weight | Tensor, verdict: Verdict, rescaled: bool) -> Layer:
    status: Status = "skipped" if rescaled else "passed" if verdict.fidelity else "failed"
    return Layer(
        module=name,
        scheme=str(item.scheme) if isinstance(item, Weight) else item.dtype.lower(),
        status=status,
        fidelity=None if rescaled else verdict.fidelity,
        figures={key: value if math.isfinite(value) else None for key, value in verdict.figures.items()},
        note=verdict.note,
    )


def _fidelity(verdicts: list[Verdict]) -> Fidelity | None:
    fidelities = {verdict.fidelity for verdict in verdicts}
    return None if None in fidelities else Fidelity.worst(*filter(None, fidelities))


def _summarize(layers: list[Layer], total: int, other_tensors: int, verdicts: list[Verdict]) -> Check:
    failed = any(verdict.fidelity is None for verdict in verdicts)
    judged = any(verdict.fidelity and verdict.note != _RESCALED for verdict in verdicts)
    return Check(
        name="weights",
        status="failed" if failed else "passed" if judged else "skipped",
        summary=summary_of(layers, other_tensors),
        layers_total=total,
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
