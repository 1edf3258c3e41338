"""What changes a model's outputs, though no weight changed: what it quantizes at run time."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weighbridge.ir.checkpoint import Checkpoint, KVCache
from weighbridge.ir.findings import Finding, Severity
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import Activations, Fidelity
from weighbridge.ir.weight import StaticScale, Weight
from weighbridge.verifiers.job import CheckOptions
from weighbridge.verifiers.weights.packed import factor_rounding
from weighbridge.verifiers.weights.pairs import CONVERT_AGAIN, Pair, Verdict, judge

_ALLOW_IT = "If that was meant, pass --allow-lossy."


def with_activations(pair: Pair, verdict: Verdict, is_dense_model: bool) -> Verdict:
    """A pair's verdict, once the quantization of its inputs and outputs has been compared too."""
    found, wanted = pair.found, pair.wanted
    if not isinstance(wanted, Weight):
        return verdict
    for (ours, our_scale), (theirs, their_scale) in zip(
        _quantizers(found) if isinstance(found, Weight) else [(None, None)] * 2,
        _quantizers(wanted),
        strict=True,
    ):
        if ours != theirs:
            message = "activations are not quantized as in the reference"
            severity: Severity = "error" if ours and theirs and not pair.allow_lossy else "warning"
            finding = Finding("activations-differ", severity, message, None, pair.name, *_shown(theirs, ours))
            verdict = _joined(verdict, finding, is_dense_model)
        elif our_scale and their_scale and (values := _differing_scale(our_scale, their_scale)):
            message = "the activation scale or its zero point differs from the reference"
            severity = "warning" if pair.allow_lossy else "error"
            finding = Finding("activation-scale-differs", severity, message, None, pair.name, *values)
            verdict = _joined(verdict, finding)
    return verdict


def compare_kv_caches(
    checkpoint: Checkpoint, reference: Checkpoint, options: CheckOptions
) -> Iterator[Verdict]:
    ours, theirs, exact = checkpoint.kv_cache, reference.kv_cache, Verdict(Fidelity.EXACT)
    if not (ours or theirs):
        return
    schemes = [side.scheme if side else None for side in (theirs, ours)]
    is_dense_model = not (checkpoint.weights if theirs else reference.weights)
    if schemes[0] != schemes[1]:
        message = "the KV cache is not quantized as in the reference"
        severity: Severity = "error" if all(schemes) and not options.allow_lossy else "warning"
        finding = Finding("kv-cache-differs", severity, message, None, None, *_shown(*schemes))
        yield _joined(exact, finding, is_dense_model)
    wanted_rules, found_rules = _weightless_rules(theirs), _weightless_rules(ours)
    if wanted_rules != found_rules:
        message = "activations without a quantized weight are not quantized or rotated as in the reference"
        severity = "error" if wanted_rules and found_rules and not options.allow_lossy else "warning"
        yield _joined(exact, Finding("activations-differ", severity, message), is_dense_model)
    if ours is None or theirs is None:
        return
    for name in sorted(filter(options.selects, ours.tensors.keys() | theirs.tensors.keys()), key=natural_key):
        found, wanted = ours.tensors.get(name), theirs.tensors.get(name)
        pair = found and wanted and Pair(name, found.reshape(found.size), wanted.reshape(wanted.size))
        if not (pair and judge(pair).fidelity):
            message = "this KV-cache scale is missing, added or changed"
            severity = "warning" if options.allow_lossy else "error"
            yield _joined(exact, Finding("kv-cache-differs", severity, message, tensor=name))


def _weightless_rules(cache: KVCache | None) -> set[str]:
    """A cache's native settings, apart from the names of their groups, which writers choose."""
    if cache is None:
        return set()
    rules = [*cache.native.get("groups", {}).values()]
    # Unless something is quantized between them, rotations of queries and keys cancel.
    if rules or cache.scheme:
        rules += cache.native.get("transforms", {}).values()
    rules += [own for key, own in cache.native.items() if key not in ("groups", "transforms")]
    return {json.dumps(rule, sort_keys=True) for rule in rules}


def _joined(verdict: Verdict, finding: Finding, is_dense_model: bool = False) -> Verdict:
    """A dense model cannot quantize anything at run time, and whoever asked for one knows that."""
    if finding.severity == "error":
        fidelity, finding = None, replace(finding, fix=f"{CONVERT_AGAIN} {_ALLOW_IT}")
    else:
        fidelity = verdict.fidelity if is_dense_model else verdict.fidelity and Fidelity.LOSSY
    return replace(verdict, fidelity=fidelity, findings=(*verdict.findings, finding))


def _quantizers(weight: Weight) -> list[tuple[Activations | None, StaticScale | None]]:
    scheme = weight.scheme
    return [(scheme.activations, weight.input_scale), (scheme.output_activations, weight.output_scale)]


def _shown(wanted: Activations | None, found: Activations | None) -> tuple[str, str]:
    # Two schemes may differ only in what their short names leave out.
    show = repr if str(wanted) == str(found) else str
    return show(wanted) if wanted else "none", show(found) if found else "none"


def _differing_scale(found: StaticScale, wanted: StaticScale) -> tuple[str, str] | None:
    """The reference's value and the checkpoint's, where they are furthest apart."""
    if factor_rounding(found.scale, wanted.scale) is None:
        label, (theirs, ours) = "", (side.scale.multipliers() for side in (wanted, found))
    else:
        label = "the zero point "
        theirs, ours = (side.zero.read_floats() if side.zero else np.zeros(1) for side in (wanted, found))
        if np.array_equal(ours, theirs) or not (ours.any() or theirs.any()):
            return None
    if ours.size != theirs.size:
        return f"{theirs.size} values", f"{ours.size} values"
    at = np.abs(ours.ravel() - theirs.ravel()).argmax()
    return f"{label}{theirs.flat[at]:.9g}", f"{label}{ours.flat[at]:.9g}"
