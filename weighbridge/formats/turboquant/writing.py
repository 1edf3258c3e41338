"""Choosing the settings of a new sidecar, and laying it out as its library's own writer does."""

import json
from dataclasses import replace
from pathlib import PureWindowsPath

from weighbridge.formats.adapter import Output, SidecarOptions, Target
from weighbridge.formats.turboquant.geometry import Geometry, read_geometry, weight_shapes
from weighbridge.formats.turboquant.json_schemas import FUSED, PAPER, TURBOKV, TURBOQUANT_KINDS, Kind
from weighbridge.formats.turboquant.manifest import current_manifest
from weighbridge.formats.turboquant.runtimes import prevents_running, runtime_findings
from weighbridge.formats.turboquant.sidecar import Recipe, Sidecar, cache_sidecar_names, read_sidecar
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding, RefusedError, UnsupportedError, WeighbridgeError

TRELLIS_FIELDS = ("trellis", "context_length", "cache_type_k")

_USUAL_SAMPLES = 128
_DEFAULTS = {FUSED: Recipe(FUSED), TURBOKV: Recipe(TURBOKV, skip_layers=(0,), residual_length=128)}
_WRITABLE_BITS = {FUSED: (3, 4), TURBOKV: (2, 4)}
_NAMES = {"fused": FUSED, "fused-turboquant": FUSED, "turbokv": TURBOKV, "turboquant": TURBOKV}
_NOTES = {
    FUSED: "The weights are dense. Pass the recipe to fused_turboquant.hf.patch_model, and generate with "
    "the cache that it returns. The manifest's pins are copied from upstream.",
    TURBOKV: "The weights are dense. Build turboquant.TurboQuantCache from nbits, residual_length, base_seed "
    "and skip_layers, and generate with it. The manifest's pins are copied from upstream.",
}


def add_sidecars(output: Output, checkpoint: Checkpoint, target: Target) -> None:
    names = cache_sidecar_names(checkpoint.side_files)
    read = (read_sidecar(kind, checkpoint.side_files[name]) for kind, name in names.items())
    sources = {old.kind: old for old in read if old.is_stand_in or not old.is_release}
    kinds = _choose_kinds(target.sidecar, list(sources))
    _check_options(target.sidecar, kinds)
    head_dim = target.sidecar.head_dim or _inherited_head_dim(sources.get(FUSED), kinds)
    geometry = _sound_geometry(checkpoint, head_dim)
    if target.sidecar.head_dim not in (None, geometry.head_dim):
        raise RefusedError(
            f"--head-dim is {head_dim}, but the model's heads have {geometry.head_dim} channels"
        )
    head_dim = head_dim and geometry.head_dim
    for kind in kinds:
        source = sources.get(kind) or next(iter(sources.values()), None)
        recipe = _choose_recipe(kind, source, target.sidecar, geometry, output.notes)
        _require_runnable(geometry, recipe, output.notes)
        document = _shared_fields(kind, geometry, _model_id(checkpoint, target, source, output.notes))
        document |= _calibration_fields(target.sidecar, source)
        own = source.document if source and source.kind is kind else {}
        document |= (
            _fused_fields(recipe, geometry, own, head_dim) if kind is FUSED else _turbokv_fields(recipe, own)
        )
        output.files[kind.file] = json.dumps(document, indent=2, sort_keys=True).encode()
        message = "the kernel pins are copied from upstream's writer, not computed"
        fix = "`weighbridge audit PATH --kernel-source DIR` recomputes them."
        output.notes.append(Finding("pins-copied", "info", message, kind.file, fix=fix))
        for key in sorted(own.keys() - document.keys()):
            message = "this unknown field of the source's sidecar is not written"
            output.notes.append(Finding("sidecar-setting-dropped", "warning", message, kind.file, key[:80]))
    for name in set(names.values()) - output.files.keys():
        output.left_out[name] = f"superseded by {kinds[0].file}"


def published_name(path: str) -> str:
    """Without the folders of this machine, whichever separator they have."""
    return PureWindowsPath(str(path).strip()).name


def _check_options(options: SidecarOptions, kinds: list[Kind]) -> None:
    for option, value in (
        ("--head-dim", options.head_dim),
        ("--calibration-samples", options.calibration_samples),
    ):
        if value is not None and (type(value) is not int or value < 1):
            raise WeighbridgeError(f"{option} must be a positive whole number, not {value!r}")
    if options.head_dim and TURBOKV in kinds:
        raise WeighbridgeError("--head-dim applies to --sidecar fused: turbokv takes the size from the keys")
    if options.calibration is None and options.calibration_samples:
        raise WeighbridgeError(
            "--calibration-samples counts the samples of --sidecar-calibration: name that too"
        )
    if options.calibration is not None and not published_name(options.calibration):
        raise WeighbridgeError(f"--sidecar-calibration {options.calibration!r} names no file")
    if options.calibration and TURBOKV in kinds and options.skip_layers is None:
        raise WeighbridgeError(
            "--sidecar-calibration only records a calibration, which for turbokv chooses the layers that "
            "stay dense. Give those with --skip-layers."
        )


def _inherited_head_dim(source: Sidecar | None, kinds: list[Kind]) -> int | None:
    if source is None or FUSED not in kinds:
        return None
    source.recipe()  # raises if a field is damaged
    return source.head_dim_override


def _sound_geometry(checkpoint: Checkpoint, head_dim: int | None) -> Geometry:
    try:
        geometry = read_geometry(checkpoint.config, "config.json", weight_shapes(checkpoint), head_dim)
    except UnsupportedError as error:
        raise RefusedError(f"{checkpoint.origin.label}: {error}, which a sidecar must state.") from error
    for finding in geometry.projection_findings():
        fix = "Check --head-dim." if head_dim else f"{finding.fix} Or give the head size with --head-dim."
        raise RefusedError(f"{checkpoint.origin.label}: {replace(finding, fix=fix)}")
    return geometry


def _choose_kinds(options: SidecarOptions, present: list[Kind]) -> list[Kind]:
    if options.kind is not None:
        kind = _NAMES.get(options.kind.strip().lower().removesuffix(".json").replace("_", "-"))
        if kind is None:
            raise WeighbridgeError(
                f"--sidecar {options.kind!r} is not a kind of sidecar. Use fused or turbokv."
            )
        return [kind]
    return present or [TURBOKV if options.skip_layers or options.bits == 2 else FUSED]


def _choose_recipe(
    kind: Kind, source: Sidecar | None, options: SidecarOptions, geometry: Geometry, notes: list[Finding]
) -> Recipe:
    """The user's settings, then the source's, then the library's defaults."""
    old = source.recipe() if source else _DEFAULTS[kind]
    base = old if old.kind is kind else _DEFAULTS[kind]
    skipped = old.skip_layers if options.skip_layers is None else options.skip_layers
    if old.kind is TURBOKV and kind is FUSED and source:
        # Skipping the first layer is turbokv's default, not a choice that someone made.
        if options.skip_layers is None and skipped == (0,) and not source.document["calibration_file"]:
            skipped = ()
        _note_dropped(source, ("skip_layers", "residual_length", "base_seed", "norm_threshold"), notes)
        _note_dropped(source, TRELLIS_FIELDS, notes)
    elif source is None and geometry.layers == 1 and options.skip_layers is None:
        skipped = ()
    recipe = replace(
        base,
        bits=old.bits if options.bits is None else options.bits,
        compress_values=old.compress_values if options.keys_only is None else not options.keys_only,
        skip_layers=tuple(sorted(set(skipped))),
    )
    _require_expressible(recipe, geometry, bits_inherited=old.kind is kind and old.bits == recipe.bits)
    return recipe


def _note_dropped(source: Sidecar, keys: tuple[str, ...], notes: list[Finding]) -> None:
    for key in filter(source.document.get, keys):
        message, found = "fused-turboquant has no such setting", json.dumps(source.document[key])[:80]
        notes.append(
            Finding("sidecar-setting-dropped", "warning", message, source.kind.file, key, found=found)
        )


def _require_expressible(recipe: Recipe, geometry: Geometry, bits_inherited: bool) -> None:
    kind, skipped = recipe.kind, list(recipe.skip_layers)
    if recipe.bits not in _WRITABLE_BITS[kind] and not bits_inherited:
        raise RefusedError(
            f"{kind.file} cannot hold a {recipe.bits}-bit cache. With --kv-bits, choose 3 or 4 for "
            "--sidecar fused, and 2 or 4 for --sidecar turbokv."
        )
    if kind is TURBOKV and recipe.compress_values is not True:
        raise RefusedError(
            f"{kind.file} cannot leave values dense. Pass --keys-and-values, or use --sidecar fused."
        )
    if kind is FUSED and skipped:
        raise RefusedError(
            f"{kind.file} cannot leave the layers {skipped} dense. "
            "Pass --skip-layers '' to compress them too, or use --sidecar turbokv."
        )
    if outside := [layer for layer in skipped if not 0 <= layer < geometry.layers]:
        raise RefusedError(
            f"the model has the layers 0 to {geometry.layers - 1}, so {outside} cannot be skipped. "
            "Choose others with --skip-layers."
        )
    if len(skipped) == geometry.layers:
        raise RefusedError("every layer would be skipped. Leave at least one out of --skip-layers.")


def _require_runnable(geometry: Geometry, recipe: Recipe, notes: list[Finding]) -> None:
    findings = runtime_findings(geometry, recipe, recipe.kind.file)
    if obstacles := [str(replace(finding, file=None)) for finding in findings if prevents_running(finding)]:
        other = next(kind for kind in TURBOQUANT_KINDS if kind is not recipe.kind)
        if any(map(prevents_running, runtime_findings(geometry, _DEFAULTS[other], other.file))):
            way_out = f"Nor can {other.name}; weighbridge.TurboQuantCache needs no sidecar."
        else:
            way_out = f"--sidecar {'fused' if other is FUSED else other.name} can."
        raise RefusedError(f"{recipe.kind.name} cannot run this model: {'; '.join(obstacles)}. {way_out}")
    notes += findings


def _model_id(checkpoint: Checkpoint, target: Target, source: Sidecar | None, notes: list[Finding]) -> str:
    inherited = source.document["source_model"] if source else None
    if name := target.model_id or inherited or (checkpoint.base or checkpoint.origin).hub_id:
        return str(name)
    message = 'the source is a local folder, so the sidecar\'s source_model is "unknown"'
    notes.append(Finding("source-model-unknown", "info", message, fix="Name the model with --model-id."))
    return "unknown"


def _shared_fields(kind: Kind, geometry: Geometry, model_id: str) -> Json:
    return {
        "method": kind.method,
        "source_model": model_id,
        "head_dim": geometry.head_dim,
        "num_hidden_layers": geometry.layers,
        "kernel_manifest": current_manifest(kind),
        "notes": _NOTES[kind],
    }


def _calibration_fields(options: SidecarOptions, source: Sidecar | None) -> Json:
    old = source.document if source else {}
    name, samples = old.get("calibration_file"), old.get("calibration_samples")
    if options.calibration:
        name, samples = published_name(options.calibration), options.calibration_samples or _USUAL_SAMPLES
    return {"calibration_file": name, "calibration_samples": samples if name else 0}


def _fused_fields(recipe: Recipe, geometry: Geometry, own: Json, head_dim: int | None) -> Json:
    architecture = next(iter(geometry.architectures), None) or own.get("architecture")
    if architecture is None:
        raise RefusedError(f"config.json does not give architectures, which {FUSED.file} must state.")
    return {
        "architecture": architecture,
        "n_q_heads": geometry.query_heads,
        "n_kv_heads": geometry.kv_heads,
        "eligible_layers": geometry.eligible_layers,
        "recipe": {
            "bits": recipe.bits,
            "compress_v": recipe.compress_values,
            "verify": own["recipe"]["verify"] if own else True,
            "head_dim": head_dim,
            "paper": PAPER,
            "library": FUSED.library,
            "kernels": "triton",
        },
    }


def _turbokv_fields(recipe: Recipe, own: Json) -> Json:
    length = own.get("context_length")
    trellis = own.get("trellis", False) or needs_trellis(length)
    return {
        "paper": PAPER,
        "library": TURBOKV.library,
        "nbits": recipe.bits,
        "residual_length": recipe.residual_length,
        "base_seed": recipe.seed,
        "skip_layers": list(recipe.skip_layers),
        "norm_threshold": own.get("norm_threshold", 5.0),
        "trellis": trellis,
        "context_length": length,
        "cache_type_k": key_cache_type(recipe.bits, trellis),
    }


def needs_trellis(context_length: int | None) -> bool:
    return (context_length or 0) >= 65536


def key_cache_type(bits: int, trellis: bool) -> str:
    return "turbo3_tcq" if trellis else f"turbo{bits}_0"
