"""Planning the modules that get new codes: on request, or because the target cannot hold theirs."""

import math
from dataclasses import replace

from weighbridge.converters.planning.activations import choose_activations
from weighbridge.converters.planning.dense_steps import fold_bias, make_dense
from weighbridge.converters.planning.exact_moves import Reachable, Reached
from weighbridge.converters.planning.fused_units import keepable
from weighbridge.converters.planning.kept_codes import carry, keep
from weighbridge.converters.planning.named_schemes import integer_name, parse_scheme
from weighbridge.converters.planning.plan import OTHER_WAYS, Plan, Recipe, step_to
from weighbridge.converters.planning.scheme_choice import Fitter, reach_exactly
from weighbridge.formats.adapter import Site
from weighbridge.ir.findings import Finding, RefusedError
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import WHOLE, Fidelity, Scheme, changed_scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.kernels.decode import Decoded


def plan_request(plan: Plan, fitter: Fitter, modules: list[str], request: Scheme) -> None:
    """Give one unit's modules the requested scheme."""
    sites = {module: _site(plan, fitter, module) for module in modules}
    scheme = fitter.spell(request, sites.values())
    if scheme is None and not plan.options.names_scheme:
        sites = _without_misfits(plan, fitter, sites, request)
        if not sites:
            return
        scheme = fitter.nearest_to(request, sites.values())
    if scheme is None:
        module = next((name for name in sites if not fitter.spell(request, [sites[name]])), modules[0])
        raise _unfit(
            module, fitter.why_not_new(request, sites[module]), _fitting_groups(plan, fitter, request)
        )
    for module, site in sites.items():
        _check_shape(module, site, scheme)
    kept = keepable(plan, _already_fitting(plan, fitter, sites, scheme))
    keep(plan, fitter, list(kept.values()), request)
    for module in sites:
        if module not in kept:
            _add_recipe(plan, fitter, module, scheme, request)


def _site(plan: Plan, fitter: Fitter, module: str) -> Site:
    shape = (plan.source.weights.get(module) or _as_linear(plan, module)).shape
    if 0 in shape:
        raise RefusedError(
            f"{module}: a matrix of {list(shape)} has no weights. Leave it out with --exclude."
        )
    return fitter.site(module, shape)


def _fitting_groups(plan: Plan, fitter: Fitter, request: Scheme) -> str | None:
    """The scheme with the nearest group size that suits every layer for which this one was asked."""
    if request.element.kind != "int" or request.granularity != "group":
        return None
    sites = {_site(plan, fitter, module) for module, scheme in plan.requested.items() if scheme == request}
    common, asked = math.gcd(*(site.columns for site in sites)), request.cell_columns
    widths = [width for width in range(8, common + 1, 8) if common % width == 0]
    # Kernels exist for powers of two, and smaller groups lose no accuracy.
    widths.sort(key=lambda width: (width.bit_count() > 1, width > asked, abs(width - asked)))
    for width in (*widths, WHOLE):
        name = integer_name(replace(request, cell_columns=width))
        if fitter.spell(replace(parse_scheme(name), input_transform=request.input_transform), sites):
            return name
    return None


def _as_linear(plan: Plan, module: str) -> Tensor:
    """A dense weight, the way round that the target packs it."""
    tensor = plan.source.tensors[f"{module}.weight"]
    return transposed(tensor) if plan.adapter.transposes(plan.family, module) else tensor


def _without_misfits(plan: Plan, fitter: Fitter, sites: dict[str, Site], default: Scheme) -> dict[str, Site]:
    """Where no scheme was named, a dense layer whose shape fits none stays as it is."""
    reasons = {
        module: fitter.why_not_new(default, site)
        for module, site in sites.items()
        if fitter.nearest_to(default, [site]) is None
    }
    if reasons and plan.adapter.sharing == "fused" and plan.adapter.sharing_required:
        reasons = dict.fromkeys(sites, "servers fuse it with a dense layer") | reasons
    for module, reason in reasons.items():
        plan.findings.append(Finding("left-dense", "warning", f"{reason}, so it stays dense", tensor=module))
    return {module: site for module, site in sites.items() if module not in reasons}


def _check_shape(module: str, site: Site, scheme: Scheme) -> None:
    transform, rank = scheme.input_transform, scheme.residual_rank
    if transform and transform.name != "rotor" and site.columns % transform.size:
        reason = f"a transform of size {transform.size} does not divide the {site.columns} columns"
        raise _unfit(module, reason)
    if rank > min(site.rows, site.columns):
        reason = f"a residual of rank {rank} is larger than the {site.rows} x {site.columns} matrix"
        raise _unfit(module, reason)


def _unfit(module: str, reason: str, fitting: str | None = None) -> RefusedError:
    other = f"--scheme {fitting} fits all of these layers. Use that" if fitting else "Choose another --scheme"
    return RefusedError(f"{module}: {reason}. {other}, or leave the layer out with --exclude.")


def _already_fitting(
    plan: Plan, fitter: Fitter, sites: dict[str, Site], scheme: Scheme
) -> dict[str, Reached | None]:
    """A transform that the target holds stays, unless the user asked for another or siblings would differ."""
    reached: dict[str, Reached | None] = dict.fromkeys(sites)
    for module, site in sites.items():
        if weight := plan.source.weights.get(module):
            own = changed_scheme(
                scheme, input_transform=scheme.input_transform or weight.scheme.input_transform
            )
            if not fitter.objection(own, [site]):
                reached[module] = reach_exactly(fitter.reachable(weight), own)
    transforms = {
        m: (r.weight.scheme if r else scheme).without_column_factors().input_transform
        for m, r in reached.items()
    }
    if plan.adapter.sharing == "fused" and len(set(transforms.values())) > 1:
        return {m: r if transforms[m] == scheme.input_transform else None for m, r in reached.items()}
    return reached


def fall_back(plan: Plan, fitter: Fitter, members: list[Reachable]) -> None:
    """Plan those members of one unit whose codes the target cannot hold, alone or together."""
    if not plan.options.allow_lossy:
        for module, reason in fitter.obstacles(members).items():
            plan.lose(module, reason, OTHER_WAYS)
        # The plan will be refused; these only let the rest of it find its own reasons.
        plan.result.weights.update({member.weight.name: member.weight for member in members})
        return
    scheme = fitter.nearest(members)
    if scheme is not None:
        _requantize(plan, fitter, members, scheme)
        return
    unfit = {member for member in members if fitter.nearest([member]) is None}
    if not unfit or (plan.adapter.sharing == "fused" and plan.adapter.sharing_required):
        unfit = set(members)
    reasons = fitter.obstacles(members)
    for weight in (member.weight for member in members if member in unfit):
        make_dense(plan, weight)
        reason = reasons.get(weight.name, "it must have the scheme of a layer that cannot be held")
        plan.lose(weight.name, f"{reason}, so it is written dense")
    rest = [member for member in members if member not in unfit]
    if rest and (blocked := carry(plan, fitter, rest)):
        fall_back(plan, fitter, blocked)


def _requantize(plan: Plan, fitter: Fitter, members: list[Reachable], scheme: Scheme) -> None:
    reasons = fitter.obstacles(members)
    kept = keepable(plan, {member.weight.name: reach_exactly(member, scheme) for member in members})
    new = [member.weight for member in members if member.weight.name not in kept]
    # New codes in another basis void a calibrated scale, and siblings must then all go without.
    mixed = len({member.weight.scheme.activations for member in members}) > 1 or any(
        weight.input_transform and weight.input_scale for weight in new
    )
    keep(plan, fitter, list(kept.values()), mixed=mixed)
    for weight in new:
        own = weight.scheme
        wanted = changed_scheme(
            scheme, activations=own.activations, output_activations=own.output_activations
        )
        _add_recipe(plan, fitter, weight.name, wanted, None, mixed)
        reason = reasons.get(weight.name, "it must have the scheme of a layer that gets new codes")
        plan.lose(weight.name, f"{reason}, so it is quantized anew")
        if scheme.element.bits < own.element.bits:
            message = f"{plan.adapter.name} has no scheme with as many bits as the source's"
            finding = Finding("fewer-bits", "warning", message, tensor=weight.name, found=str(scheme))
            plan.findings.append(finding)


def _add_recipe(
    plan: Plan, fitter: Fitter, module: str, scheme: Scheme, request: Scheme | None, mixed: bool = False
) -> None:
    weight = plan.source.weights.get(module)
    choice = choose_activations(plan, fitter, module, scheme, request, mixed, same_codes=False)
    if weight is not None:
        fold_bias(plan, weight)
    else:
        del plan.result.tensors[f"{module}.weight"]
    dense = Decoded(weight) if weight else _as_linear(plan, module)
    fixed = plan.adapter.fixed_global_scale(choice.scheme, plan.target)
    kind = plan.adapter.transposes(plan.family, module)
    plan.recipes[module] = Recipe(module, dense, choice.scheme, fixed, choice.input_scale, transposed=kind)
    plan.steps[module] = step_to(choice.scheme, Fidelity.LOSSY, note="gets new codes")
    if choice.loss:
        plan.lose(module, choice.loss)
