"""Planning the modules that keep their codes."""

from dataclasses import replace

from weighbridge.converters.planning.activations import choose_activations
from weighbridge.converters.planning.exact_moves import Reachable, Reached
from weighbridge.converters.planning.plan import Plan, Step
from weighbridge.converters.planning.scheme_choice import Fitter
from weighbridge.ir.scheme import Fidelity, Scheme


def carry(plan: Plan, fitter: Fitter, members: list[Reachable]) -> list[Reachable]:
    """Keep the codes of a unit's members where the target can hold them. Returns the others."""
    reached = fitter.keep_codes(members)
    may_differ = len(members) > 1 and not plan.adapter.sharing_required
    if may_differ and (reached is None or _sharing_costs(fitter, members, reached)):
        return [member for member in members if carry(plan, fitter, [member])]
    if reached is None:
        return members
    keep(plan, fitter, reached)
    return []


def _sharing_costs(fitter: Fitter, members: list[Reachable], reached: list[Reached]) -> bool:
    return len({member.weight.scheme for member in members}) > 1 and any(
        result.bound or fitter.activation_objection(result.weight.scheme) for result in reached
    )


def keep(
    plan: Plan, fitter: Fitter, reached: list[Reached], request: Scheme | None = None, mixed: bool = False
) -> None:
    """`request` is the user's scheme. `mixed`: siblings outside `reached` have other activations."""
    if plan.adapter.sharing_required and not mixed:
        schemes = (result.weight.scheme for result in reached)
        mixed = len({(scheme.activations, scheme.output_activations) for scheme in schemes}) > 1
    for result in reached:
        weight = result.weight
        choice = choose_activations(plan, fitter, weight.name, weight.scheme, request, mixed, same_codes=True)
        if choice.scheme is not weight.scheme or choice.input_scale is not weight.input_scale:
            output_scale = weight.output_scale if choice.scheme.output_activations else None
            weight = replace(
                weight, scheme=choice.scheme, input_scale=choice.input_scale, output_scale=output_scale
            )
        weight, lost = plan.adapter.settle(weight, plan.target)
        plan.keep(weight, result.bound)
        if choice.needs_calibration:
            plan.uncalibrated.append(weight.name)
        if choice.change:
            plan.steps[weight.name] = Step(str(weight.scheme), Fidelity.LOSSY, note=choice.change)
        for reason in filter(None, (choice.loss, lost)):
            plan.lose(weight.name, reason)
