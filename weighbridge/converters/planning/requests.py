"""Which scheme the options ask for each module, where `--scheme` may be given several times."""

from dataclasses import replace

from weighbridge.converters.options import SchemeRule
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.selection import Matrices, refuse_conv1d
from weighbridge.converters.planning.stacked_experts import split_chosen, unservable
from weighbridge.formats.common.experts import DenseStack
from weighbridge.ir.findings import Finding, RefusedError, WeighbridgeError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import FP4, Scheme, TransformKind

_USUAL_TRANSFORM_SIZE = 32


def requested_schemes(plan: Plan) -> dict[str, Scheme] | None:
    """By module. None: the codes are to be kept.

    Stacked experts that are among the modules get split, in the plan's source and in its result.
    """
    options, general = plan.options, _general_scheme(plan)
    if general is None and not options.scheme_rules:
        return None
    matrices = Matrices(plan)
    names: dict[str, str] = {}
    for rule in options.scheme_rules:
        names |= dict.fromkeys(_taken_by(rule, matrices, names), rule.scheme)
    if general is not None:
        rest = matrices.chosen(options.include) - names.keys()
        if not rest:
            raise RefusedError(f"--scheme {general} gets no layer, since the patterns take them all")
        names |= dict.fromkeys(rest, general)
    schemes = {name: _scheme(plan, name) for name in dict.fromkeys(names.values())}
    refuse_conv1d(plan, names)
    matrices.note_those_left(names)
    requests = {module: schemes[name] for module, name in names.items()}
    if options.scheme_rules:
        _refuse_split_units(plan, requests, names)
    if not options.include:
        requests = _servable(plan, matrices, requests)
    split_chosen(plan, matrices.members, set(requests))
    return requests


def _general_scheme(plan: Plan) -> str | None:
    """The user's scheme without a pattern, or the target's default for a dense model."""
    options, name = plan.options, plan.adapter.default_scheme
    if options.names_scheme:
        return options.scheme
    if options.calibration:
        raise WeighbridgeError("--calibration needs a --scheme, such as nvfp4, fp8-static or w4a16-g128")
    if plan.source.weights or plan.adapter.holds_unquantized:
        if options.include or options.exclude:
            raise WeighbridgeError("--include and --exclude choose what --scheme quantizes: name a scheme")
        return None
    if not options.allow_lossy:
        raise RefusedError(
            f"{plan.source.origin.label} is not quantized, so converting it to {plan.adapter.name} is "
            f"lossy. Name a scheme, such as --scheme {name}, or pass --allow-lossy to get that one."
        )
    return name


def _scheme(plan: Plan, name: str) -> Scheme:
    scheme = parse_scheme(dict(plan.adapter.scheme_aliases).get(name.strip().lower(), name))
    transform = plan.options.transform
    if transform == "identity":
        return scheme
    if scheme.input_transform:
        raise WeighbridgeError(f"--scheme {name} has its own transform: leave out --transform")
    size = scheme.cell_columns if scheme.element == FP4 else _USUAL_TRANSFORM_SIZE
    kind = TransformKind("per-block" if transform == "wush" else "hadamard", size)
    return replace(scheme, input_transform=kind)


def _taken_by(rule: SchemeRule, matrices: Matrices, taken: dict[str, str]) -> set[str]:
    """A pattern chooses as --include does, and the first that matches a module gets it."""
    modules = matrices.chosen_for(rule)
    if not modules:
        raise RefusedError(
            f"--scheme {rule} gets no layer: --include or --exclude leaves out all that it matches"
        )
    if modules <= taken.keys():
        raise RefusedError(
            f"--scheme {rule} gets no layer: earlier patterns take all that it matches. "
            "The first match wins, so put the narrower pattern first."
        )
    plan, free = matrices.plan, modules - taken.keys()
    message, example = f"--scheme {rule} takes {len(free):,} of the layers", min(free, key=natural_key)
    if overlap := len(modules) - len(free):
        message += f", and leaves {overlap:,} to earlier patterns"
    plan.findings.append(Finding("scheme-by-pattern", "info", message, tensor=example))
    return free


def _refuse_split_units(plan: Plan, requests: dict[str, Scheme], names: dict[str, str]) -> None:
    """Where the format can say it and a runtime is named, that runtime's rules decide."""
    adapter = plan.adapter
    if adapter.sharing != "fused" or (plan.options.runtime and not adapter.sharing_required):
        return
    first: dict[str, str] = {}
    for module in sorted(requests, key=natural_key):
        sibling = first.setdefault(plan.family.serving_unit(module), module)
        if requests[sibling] != requests[module]:
            other_way = "" if adapter.sharing_required else ", or name a --runtime that keeps them apart"
            raise RefusedError(
                f"{sibling} would be {names[sibling]} and {module} {names[module]}, but servers run the two "
                f"as one layer with one scheme. Give a pattern that matches all of its parts{other_way}."
            )


def _servable(plan: Plan, matrices: Matrices, requests: dict[str, Scheme]) -> dict[str, Scheme]:
    members = matrices.members
    staying: dict[DenseStack, Finding] = {}
    for scheme in dict.fromkeys(requests[module] for module in members if module in requests):
        stacks = dict.fromkeys(dense for module, dense in members.items() if requests.get(module) == scheme)
        staying |= unservable(plan, scheme, stacks)
    plan.findings += staying.values()
    return {module: scheme for module, scheme in requests.items() if members.get(module) not in staying}
