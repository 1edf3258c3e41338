"""Which activation quantization a module gets in the target, and where its static scale comes from."""

from dataclasses import dataclass, replace

from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.scheme_choice import Fitter
from weighbridge.ir.checkpoint import KVCache
from weighbridge.ir.findings import Finding, RefusedError
from weighbridge.ir.scheme import Activations, Scheme, changed_scheme
from weighbridge.ir.tensor import cast
from weighbridge.ir.weight import Factor, StaticScale

# WUSH's constants. With 0.1, E4M3 group scales cover activations from 0.001 to 269.
_ASSUMED_SCALES = {"F8_E4M3": 0.1, "F8_E8M0": 1 / 3}


@dataclass(frozen=True, slots=True)
class Choice:
    scheme: Scheme
    input_scale: StaticScale | None
    needs_calibration: bool = False
    # What is not as before: `loss` needs the user's consent, and `change` has it, by the scheme or target.
    loss: str | None = None
    change: str | None = None


def choose_activations(
    plan: Plan,
    fitter: Fitter,
    module: str,
    scheme: Scheme,
    request: Scheme | None,
    mixed: bool,
    *,
    same_codes: bool,
) -> Choice:
    """`request` is the user's scheme. `mixed`: the module's siblings cannot all have the same setting."""
    adapter, source = plan.adapter, plan.source.weights.get(module)
    had = source.scheme.activations if source else None
    if request is None and not mixed and not scheme.activations and not adapter.implied_activations(scheme):
        objection = fitter.activation_objection(scheme)
        return Choice(
            changed_scheme(scheme, output_activations=None) if objection else scheme, None, loss=objection
        )
    if request is not None:
        scheme = changed_scheme(scheme, activations=request.activations, output_activations=None)
    shape = (source or plan.source.tensors[f"{module}.weight"]).shape
    objection = fitter.activation_objection(scheme, fitter.site(module, shape))
    same_basis = same_codes or not (scheme.input_transform or (source and source.input_transform))
    if request is None and scheme.activations and not objection:
        if scheme.activations.static and not same_basis:
            objection = "its activation scale was calibrated behind the transform"
        elif mixed:
            objection = f"{adapter.name} needs one activation setting for this layer and its siblings"
    bare = changed_scheme(scheme, activations=None, output_activations=None)
    implied = adapter.implied_activations(bare)
    if objection and request is not None and implied is None:
        raise RefusedError(f"{module}: {objection}. Choose a --scheme with 16-bit activations (a16).")
    if objection or scheme.activations is None:
        scheme = changed_scheme(bare, activations=implied)
    loss = objection if request is None else None
    dropped = (had and scheme.activations != had) or (source and source.scheme.output_activations)
    change = "its activation quantization changes" if request is not None and dropped else None
    if scheme.activations and not had:
        change = "it gains activation quantization"
    if scheme.activations and scheme.activations != had and (request is None or request.activations is None):
        message = f"{adapter.name} also quantizes this layer's activations, in a way that the source does not"
        plan.findings.append(
            Finding("activations-added", "warning", message, tensor=module, found=str(scheme.activations))
        )

    activations = scheme.activations
    if activations is None or not activations.static:
        return Choice(scheme, None, loss=loss, change=change)
    divides = adapter.global_scale_divides(activations)
    if plan.options.calibration and activations.peak is None:
        change = change or "its activation scale is calibrated anew"
        return Choice(scheme, StaticScale(Factor.of(1.0, divides)), True, loss, change)
    if source and source.input_scale and activations == had and same_basis:
        factor = source.input_scale.scale.oriented(divides)
        if activations.granularity == "group":
            factor = replace(factor, values=cast(factor.values, "F32"))
        return Choice(scheme, replace(source.input_scale, scale=factor), loss=loss, change=change)
    return Choice(scheme, _assumed_scale(plan, module, activations, divides), loss=loss, change=change)


def _assumed_scale(plan: Plan, module: str, activations: Activations, divides: bool) -> StaticScale:
    value = _ASSUMED_SCALES.get(activations.scale_dtype or "")
    if value is None:
        raise RefusedError(
            f"{module}: {activations} activations need a calibrated scale. "
            "Pass --calibration FILE, or choose a scheme with dynamic activations, such as fp8."
        )
    if activations.peak is None:
        message = "the activation scale is assumed, not calibrated"
        plan.findings.append(
            Finding(
                "activation-scale-assumed",
                "warning",
                message,
                tensor=module,
                found=f"{value:g}",
                fix="Pass --calibration FILE.",
            )
        )
    return StaticScale(Factor.of(value).oriented(divides), assumed=True)


def activations_dropped(module: str) -> Finding:
    message = "activation quantization is dropped: a dense model has none"
    return Finding("activations-dropped", "warning", message, tensor=module)


def plan_weightless(plan: Plan) -> None:
    """Quantization that belongs to no quantized weight: the KV cache's, and groups of activations alone."""
    adapter, cache = plan.adapter, plan.result.kv_cache
    if cache is None or adapter.kv_objection(cache) is None:
        return
    plan.result.kv_cache = None
    plan.result.left_out |= dict.fromkeys(cache.tensors, f"{adapter.name} has no use for it")
    groups = cache.native.get("groups", {}).values()
    for target in (target for group in groups for target in group["targets"]):
        if adapter.stores_dense_only:
            plan.findings.append(activations_dropped(target))
        else:
            plan.lose(target, f"only its activations are quantized, which {adapter.name} cannot express")
    # Without a scheme, what remains is a rotation of queries and keys, which cancels in the scores.
    if cache.scheme is None:
        return
    if adapter.stores_dense_only:
        message = "KV-cache quantization is dropped: a dense model has none"
        plan.findings.append(Finding("kv-cache-dropped", "warning", message))
    else:
        objection = adapter.kv_objection(KVCache(cache.scheme, {})) if groups else adapter.kv_objection(cache)
        plan.lose(
            "the KV cache", objection or "it goes with the layers whose activations alone are quantized"
        )
