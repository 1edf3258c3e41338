"""Deciding what becomes of every module. Whatever will be refused is refused here."""

from dataclasses import replace

from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.activations import activations_dropped, plan_weightless
from weighbridge.converters.planning.dense_steps import cast_tensors, make_dense
from weighbridge.converters.planning.fused_units import (
    bound_to_dense,
    check_sharing,
    share_global_scales,
    units,
)
from weighbridge.converters.planning.kept_codes import carry
from weighbridge.converters.planning.named_weights import without_named_weights
from weighbridge.converters.planning.new_codes import fall_back, plan_request
from weighbridge.converters.planning.plan import OTHER_WAYS, Plan
from weighbridge.converters.planning.requests import requested_schemes
from weighbridge.converters.planning.runtime_limits import runtime_limits
from weighbridge.converters.planning.scheme_choice import Fitter
from weighbridge.converters.planning.selection import (
    note_unknown_family,
    with_head_apart,
)
from weighbridge.converters.planning.stacked_experts import note_assumed_layout, note_what_stays_dense
from weighbridge.families import Role
from weighbridge.formats.adapter import Adapter, Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint, with_dtype
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import Finding, RefusedError, WeighbridgeError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import Fidelity
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.storage.inventory import find_name


@reading_ahead()
def make_plan(source: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Plan:
    missing = next((note for note in source.notes if note.code == "base-missing"), None)
    if missing and not (single_file and adapter.name == source.format):
        raise RefusedError(str(missing))
    if objection := adapter.model_objection(source.config):
        raise RefusedError(f"{source.origin.label}: {objection}. Convert it with --to compressed-tensors.")
    source = source if adapter.packs_any_matrix else with_head_apart(source, options)
    target = _target(source, adapter, options, single_file)
    config = (
        source.config
        if target.dtype == source.dtype or not source.config
        else with_dtype(source.config, target.dtype)
    )
    result = replace(
        source,
        format=adapter.name,
        config=config,
        weights={},
        tensors=dict(source.tensors),
        side_files=dict(source.side_files),
        left_out=dict(source.left_out),
        derived=set(source.derived),
        notes=[],
    )
    plan = Plan(source, adapter, target, options, without_named_weights(result))
    if adapter.stores_dense_only:
        _plan_dense(plan)
        note_assumed_layout(plan)
    else:
        _plan_quantized(plan)
    cast_tensors(plan)
    _plan_the_rest(plan)
    note_unknown_family(plan)
    plan.demand_consent()
    return plan


def _target(source: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Target:
    if options.dtype and options.dtype not in adapter.model_dtypes:
        held = " or ".join(CONFIG_NAMES[dtype] for dtype in adapter.model_dtypes)
        raise RefusedError(f"{adapter.name} holds {held} models, not {CONFIG_NAMES[options.dtype]}")
    dtype = options.dtype or (
        source.dtype if source.dtype in adapter.model_dtypes else adapter.model_dtypes[0]
    )
    model_id = (
        options.model_id or source.model_id or (source.base and source.base.hub_id) or source.origin.hub_id
    )
    dialect = adapter.dialect(source)
    return Target(dtype, single_file, model_id or None, options.sidecar, dialect, options.splitting_rule)


def _plan_dense(plan: Plan) -> None:
    options = plan.options
    if options.names_scheme or options.calibration or options.include or options.exclude:
        raise WeighbridgeError(
            f"{plan.adapter.name} holds no quantized weights: "
            "leave out --scheme, --include, --exclude and --calibration"
        )
    for weight in plan.source.weights.values():
        make_dense(plan, weight)
        if weight.scheme.activations or weight.scheme.output_activations:
            plan.findings.append(activations_dropped(weight.name))


def _plan_quantized(plan: Plan) -> None:
    adapter, options = plan.adapter, plan.options
    fitter = Fitter(
        adapter,
        plan.target,
        plan.family,
        adapter.narrows and not options.keep_bits,
        options.symmetric,
        runtime_limits(plan, adapter.name),
    )
    requests = requested_schemes(plan)
    is_asked, chosen = requests is not None, requests or {}
    plan.requested = chosen
    source = plan.source
    beside_dense, modules = bound_to_dense(plan, chosen), []
    # Writing them all dense would leave nothing in this format.
    stays_beside_dense = not is_asked and beside_dense == source.weights.keys()
    if stays_beside_dense:
        for module in sorted(beside_dense, key=natural_key):
            plan.lose(module, "servers fuse it with a dense layer, and cannot load the two", OTHER_WAYS)
        beside_dense = set()
    for module in sorted({*source.weights, *chosen}, key=natural_key):
        if reason := _lack_of_room(plan, fitter, module, module in chosen):
            _plan_without_room(plan, module, module in chosen, reason)
        elif module in beside_dense:
            make_dense(plan, source.weights[module])
            reason = "servers fuse it with a dense layer, so it must be dense too"
            plan.lose(module, reason, OTHER_WAYS)
        else:
            modules.append(module)
    for unit in units(plan, modules, {module: w.scheme for module, w in source.weights.items()}):
        for request in dict.fromkeys(chosen[module] for module in unit if module in chosen):
            plan_request(plan, fitter, [module for module in unit if chosen.get(module) == request], request)
        members = [fitter.reachable(source.weights[module]) for module in unit if module not in chosen]
        if members and (blocked := carry(plan, fitter, members)):
            fall_back(plan, fitter, blocked)
    if (source.weights or is_asked) and not plan.result.weights and not plan.recipes:
        reasons = [f" {loss.module}: {loss.reason}." for loss in plan.losses[:1]]
        reasons += [f" {str(note).removesuffix('.')}." for note in plan.findings[-1:]]
        raise RefusedError(
            f"{adapter.name} can hold no layer of this model.{''.join(reasons[:1])} Use --to dense."
        )
    if not stays_beside_dense:
        check_sharing(plan)
    share_global_scales(plan)
    if is_asked:
        note_what_stays_dense(plan)


def _lack_of_room(plan: Plan, fitter: Fitter, module: str, is_chosen: bool) -> str | None:
    """Why an embedding, a head, a router or a Conv1D must be dense."""
    if plan.adapter.holds_only_experts and not plan.family.expert_bank(module):
        return f"{plan.adapter.name} quantizes only the routed experts"
    is_embedding, adapter = plan.family.is_embedding(module), plan.adapter
    weight = plan.source.weights.get(module)
    if weight is not None and weight.transposed != adapter.transposes(plan.family, module):
        return f"{adapter.name} packs this layer the other way round"
    home = ADAPTERS.get(plan.source.format)
    if weight is not None and home and home.packs_any_matrix and not adapter.packs_any_matrix:
        if plan.family.role(module) is Role.ROUTER:
            return f"the loaders of {adapter.name} take only a dense router"
        if plan.family.ties_head and plan.family.is_token_embedding(module):
            return f"the loaders of {adapter.name} tie a head only to a dense embedding"
    if not (is_embedding or plan.family.is_head(module)):
        return None
    if not (adapter.holds_embeddings if is_embedding else adapter.holds_head):
        return f"{adapter.name} holds no quantized {'embedding' if is_embedding else 'head'}"
    if is_chosen or weight is None or not plan.options.runtime or fitter.fits_alone(fitter.reachable(weight)):
        return None
    return fitter.runtime_objection(weight.scheme, fitter.site(module, weight.shape))


def _plan_without_room(plan: Plan, module: str, is_chosen: bool, reason: str) -> None:
    weight = plan.source.weights.get(module)
    if weight is None or (is_chosen and plan.options.singles_out(module)):
        raise RefusedError(f"{module}: {reason}. Leave it out with --exclude.")
    make_dense(plan, weight)
    plan.findings.append(Finding("left-dense", "warning", f"{reason}, so it is written dense", tensor=module))
    if weight.scheme.activations or weight.scheme.output_activations:
        plan.lose(module, f"{reason}, so its activation quantization is lost")


def _plan_the_rest(plan: Plan) -> None:
    source, result, adapter = plan.source, plan.result, plan.adapter
    plan_weightless(plan)
    restored = {note.tensor for note in source.notes if note.code == "bias-restored"}
    if objection := adapter.bias_objection():
        for module in (*result.weights, *plan.recipes):
            name = f"{module}.bias"
            if (bias := result.tensors.pop(name, None)) is not None:
                result.left_out[name] = objection
                if bias.read_floats().any():
                    plan.lose(module, objection, "add --no-base-biases" if name in restored else "")
    for module, reason in source.altered.items():
        if module in plan.steps:
            plan.steps[module] = replace(plan.steps[module], fidelity=Fidelity.LOSSY, note=reason)
        # A restored bias is the user's choice. Otherwise the activations differ, which a dense target
        # and a named scheme both consent to.
        is_agreed = adapter.stores_dense_only or (plan.options.names_scheme and module in plan.requested)
        if f"{module}.bias" not in restored and not is_agreed:
            plan.lose(module, f"the layer {reason}")
    if source.dialect and source.dialect != plan.target.dialect and not adapter.stores_dense_only:
        for key, reason in source.dialect.untranslatable().items():
            result.left_out[key] = reason
            plan.lose(key, reason)
    for key in source.unknown_settings:
        result.left_out[key] = reason = "a quantization setting that is not understood cannot be carried over"
        plan.lose(key, reason, "remove the key if no loader acts on it")
    # The reader took the source format's own. Any other is stale, and loaders would follow it.
    for other in ADAPTERS.values():
        for name in filter(None, (find_name(result.side_files, own) for own in other.own_files)):
            del result.side_files[name]
            result.left_out[name] = f"describes an earlier {other.name} quantization"
