"""What a conversion adds to its source's provenance record."""

import hashlib
from collections import Counter
from dataclasses import replace

from weighbridge._version import __version__
from weighbridge.converters.options import Calibration, ConvertOptions
from weighbridge.converters.planning.plan import Plan
from weighbridge.ir.checkpoint import Checkpoint, Json, Origin
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import CheckpointError
from weighbridge.storage import inventory
from weighbridge.storage.hub.identity import hub_identity, is_hub_id
from weighbridge.storage.output.provenance import CalibrationRecord, Step, extended, read_provenance
from weighbridge.storage.source import Source
from weighbridge.storage.text import read_text


def with_provenance(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """No weight depends on the steps, so a damaged record is left out with a warning."""
    try:
        return replace(checkpoint, provenance=read_provenance(source))
    except CheckpointError as error:
        reason = "the source's provenance record is damaged, so its steps are unknown"
        note = replace(error.finding, code="provenance-invalid", severity="warning", fix=None)
        return replace(
            checkpoint,
            provenance={},
            left_out=checkpoint.left_out | {inventory.PROVENANCE: reason},
            notes=[*checkpoint.notes, note],
        )


def provenance_of(plan: Plan, model: Checkpoint, left_out: dict[str, str]) -> Json:
    source, options = plan.source, plan.options
    hub_id, commit = hub_identity(source.origin)
    schemes = Counter(weight.scheme for weight in model.weights.values())
    names: Counter[str] = Counter()
    for scheme, count in schemes.items():
        names[str(scheme)] += count
    step = Step(
        tool_version=__version__,
        source_format=source.format,
        source_hub_id=hub_id,
        source_commit=commit,
        target_format=plan.adapter.name,
        scheme=options.scheme,
        fidelity=plan.fidelity.value,
        schemes=dict(sorted(names.items())),
        options=_options(options, source),
        calibration=_calibration(options.calibration) if options.calibration else None,
        follows_gap=_follows_gap(source),
        left_out=dict(sorted(left_out.items())),
    )
    return extended(source.provenance, step, _reciprocal_originals(model))


def _follows_gap(source: Checkpoint) -> bool:
    """Other quantizers copy side files, so a record may describe the model that this one was made from."""
    last = source.provenance
    if not last:
        return last is not None
    return last["target_format"] != source.format and bool(source.weights or last.get("schemes"))


def _options(options: ConvertOptions, source: Checkpoint) -> Json:
    """Those that were given and decide the weights' values, under their names in Python."""
    sidecar, deployment = options.sidecar, options.deployment
    given = {
        "scheme": options.scheme_texts,
        "include": [pattern.text for pattern in options.include],
        "exclude": [pattern.text for pattern in options.exclude],
        "like": options.like and _checkpoint(options.like.origin) | {"format": options.like.format},
        "base": source.base and _checkpoint(source.base),
        "transform": options.transform != "identity" and options.transform,
        "dtype": options.dtype and CONFIG_NAMES[options.dtype],
        "allow_lossy": options.allow_lossy,
        "symmetric": options.symmetric,
        "model_id": is_hub_id(options.model_id or "") and options.model_id,
        "splitting_rule": options.splitting_rule,
        "runtime": options.runtime,
        "gpu": options.runtime and deployment.gpu.name,
        "tensor_parallel": deployment.tensor_parallel > 1 and deployment.tensor_parallel,
        "sidecar": sidecar.kind,
        "kv_bits": sidecar.bits,
        "head_dim": sidecar.head_dim,
    }
    # For these, false and empty are choices.
    chosen = {
        "keys_only": sidecar.keys_only,
        "skip_layers": sidecar.skip_layers,
        "base_biases": None if options.base_biases else False,
    }
    return {name: value for name, value in given.items() if value} | {
        name: value for name, value in chosen.items() if value is not None
    }


def _checkpoint(origin: Origin) -> Json:
    return dict(zip(("hub_id", "commit"), hub_identity(origin), strict=True))


def _calibration(calibration: Calibration) -> CalibrationRecord:
    return CalibrationRecord(
        text_sha256=hashlib.sha256(read_text(calibration.text).encode()).hexdigest(),
        method=calibration.method,
        tokens=calibration.tokens,
        damping=calibration.damping,
        activation_quantile=calibration.activation_quantile,
    )


def _reciprocal_originals(model: Checkpoint) -> dict[str, float]:
    originals = {}
    for weight in model.weights.values():
        static = weight.input_scale.scale if weight.input_scale else None
        for role, factor in (("weight", weight.global_scale), ("input", static)):
            if factor and factor.original is not None and not factor.inverts_exactly:
                originals[f"{weight.name}.{role}"] = factor.original
    return originals
