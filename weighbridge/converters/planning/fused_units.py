"""What modules that a server runs together must have in common: a scheme, and a global scale."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from weighbridge.converters.planning.exact_moves import Reached, share_global_scale
from weighbridge.converters.planning.plan import Plan
from weighbridge.formats.adapter import Adapter
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.scheme import Scheme


def units(plan: Plan, modules: Iterable[str], schemes: Mapping[str, Scheme]) -> list[list[str]]:
    """The modules, grouped by which must, or should, have one scheme. `schemes` are those known so far."""
    adapter, family = plan.adapter, plan.family
    if adapter.sharing == "module":
        return [[module] for module in modules]
    grouped = defaultdict(list)
    for module in modules:
        if adapter.sharing == "fused":
            grouped[family.serving_unit(module)].append(module)
        else:
            is_apart = module in schemes and adapter.is_declared_apart(schemes[module], plan.target)
            grouped["apart" if is_apart else ""].append(module)
    return list(grouped.values())


def bound_to_dense(plan: Plan, chosen: Iterable[str]) -> set[str]:
    """The quantized modules that the target cannot run, because they are fused with a dense one."""
    if not _forbids_dense_siblings(plan.adapter):
        return set()
    unit_of = plan.family.serving_unit
    dense = set(map(unit_of, dense_matrices(plan.source))) - set(map(unit_of, chosen))
    return {module for module in plan.source.weights if unit_of(module) in dense}


def keepable(plan: Plan, reached: dict[str, Reached | None]) -> dict[str, Reached]:
    """Those of a unit's modules whose codes can stay, although the others get new ones."""
    kept = {module: result for module, result in reached.items() if result}
    for siblings in (
        plan.adapter.global_scale_sets(plan.result.config, reached)
        if plan.adapter.shares_global_scale
        else ()
    ):
        weights = [kept[module].weight for module in siblings if module in kept]
        if len(siblings) == 1 or not any(weight.global_scale for weight in weights):
            continue
        factors = (weight.global_scale for weight in share_global_scale(weights))
        multipliers = {float(factor.multipliers()[0]) for factor in factors if factor}
        if len(weights) < len(siblings) or len(multipliers) > 1:
            for weight in weights:
                del kept[weight.name]
    return kept


def check_sharing(plan: Plan) -> None:
    """Servers cannot run a fused layer whose parts differ, as --include or the source may leave them."""
    adapter = plan.adapter
    if not adapter.sharing_required or (plan.losses and not plan.options.allow_lossy):
        return
    schemes = {name: weight.scheme for name, weight in plan.result.weights.items()}
    schemes |= {name: recipe.scheme for name, recipe in plan.recipes.items()}
    is_fused = adapter.sharing == "fused"
    dense = dense_matrices(plan.result) if _forbids_dense_siblings(adapter) else []
    for unit in units(plan, [*schemes, *dense], schemes):
        kinds = {schemes[module].without_column_factors() if module in schemes else None for module in unit}
        if len(kinds if is_fused else {kind and _model_wide_part(kind) for kind in kinds}) > 1:
            scope = "this layer and its siblings" if is_fused else "the whole model"
            raise RefusedError(
                f"{unit[0]}: {adapter.name} needs one scheme for {scope}, and there would be several. "
                "Name one --scheme for them, and choose all of them, or none, with --include and --exclude."
            )


def share_global_scales(plan: Plan) -> None:
    weights = plan.result.weights
    if plan.adapter.shares_global_scale:
        for siblings in plan.adapter.global_scale_sets(
            plan.result.config, (name for name, weight in weights.items() if weight.global_scale)
        ):
            shared = share_global_scale([weights[name] for name in siblings])
            weights.update(zip(siblings, shared, strict=True))


def _forbids_dense_siblings(adapter: Adapter) -> bool:
    return adapter.sharing_required and adapter.sharing == "fused" and not adapter.holds_dense_siblings


def _model_wide_part(scheme: Scheme) -> Scheme:
    return replace(scheme, scale_dtype="", input_transform=None, residual_rank=0, reordered=False)
