"""Whether new codes reach the experts that a dense model stores stacked."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.runtime_limits import runtime_limits
from weighbridge.converters.planning.scheme_choice import Fitter
from weighbridge.families import Role
from weighbridge.families.experts import expert_layout
from weighbridge.formats.adapter import Adapter
from weighbridge.formats.common.experts import DenseStack, bias_of, dense_stacks, expert_module, split_stacks
from weighbridge.formats.registry import ADAPTERS, writable_formats
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import Finding, Severity
from weighbridge.ir.name_order import block_of, first_of_its_kind, natural_key
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.registry import all_runtimes, find_runtime
from weighbridge.runtimes.stored import Use

_LARGE_SHARE = 0.2
# Convolution kernels have three axes too, and one of them is short.
_LEAST_SIDE = 16
_OTHER_SCHEMES = ("w4a16-g32", "fp8")


def stack_members(plan: Plan) -> dict[str, DenseStack]:
    """Each matrix that could be cut out of a stack, by the name that it would have."""
    return {module: dense for dense in _cuttable_stacks(plan) for module, _, _ in dense.modules()}


def _cuttable_stacks(plan: Plan) -> list[DenseStack]:
    return dense_stacks(plan.source) if expert_layout(plan.source.config).is_known else []


def unservable(plan: Plan, request: Scheme, stacks: Collection[DenseStack]) -> dict[DenseStack, Finding]:
    """The stacks that should stay dense, since no runtime would load their block's experts as asked."""
    blocks: dict[str, list[DenseStack]] = {}
    for dense in stacks:
        blocks.setdefault(dense.block, []).append(dense)
    found: dict[DenseStack, Finding] = {}
    by_kind: dict[object, Finding | None] = {}
    for block, own in blocks.items():
        parts = tuple((s.stack, s.shape, bool(bias_of(plan.source, s))) for s in own)
        kind = (first_of_its_kind(block), parts)
        if kind not in by_kind:
            by_kind[kind] = _why_dense(plan, request, own)
        if finding := by_kind[kind]:
            found |= {dense: replace(finding, tensor=dense.tensor_name) for dense in own}
    return found


def _why_dense(plan: Plan, request: Scheme, stacks: list[DenseStack]) -> Finding | None:
    reason = _objection(plan, plan.adapter, request, stacks)
    if not reason:
        return None
    way = _working_way(plan, request, stacks)
    fix = f"{way} quantizes them. " if way else ""
    fix += "To quantize them here all the same, give an --include that matches them."
    return Finding("left-dense", "warning", f"these experts stay dense: {reason}", fix=fix)


def split_chosen(plan: Plan, members: dict[str, DenseStack], chosen: set[str]) -> None:
    """A block's experts are stacked or split as a whole."""
    blocks = {members[module].block for module in chosen & members.keys()}
    stacks = [dense for dense in dict.fromkeys(members.values()) if dense.block in blocks]
    plan.source, plan.result = split_stacks(plan.source, stacks), split_stacks(plan.result, stacks)


def note_what_stays_dense(plan: Plan) -> None:
    """Names the stacks that nothing can be cut from, and a large dense share of the blocks."""
    family, result = plan.family, plan.result
    cuttable = {dense.tensor_name for dense in _cuttable_stacks(plan)}
    sizes: Counter[str] = Counter()
    for name, tensor in result.tensors.items():
        module, shape = name.removesuffix(".weight"), tensor.shape
        if tensor.dtype not in DENSE_FLOATS or len(shape) not in (2, 3) or min(shape[-2:]) < _LEAST_SIDE:
            continue
        if not block_of(f".{module}.") or family.role(module) in (Role.TOWER, Role.EMBEDDING):
            continue
        sizes[name] = tensor.size
        is_stack = shape[0] > 1 if len(shape) == 3 else module == name and ".experts." in name
        if is_stack and name not in cuttable and not name.endswith("bias"):
            message = "a stack of matrices stays dense: how this model type lays it out is not known"
            plan.findings.append(Finding("left-dense", "warning", message, tensor=name))
    quantized = sum(weight.size for weight in result.weights.values())
    quantized += sum(recipe.source.size for recipe in plan.recipes.values())
    share = sizes.total() / (sizes.total() + quantized)
    if share >= _LARGE_SHARE:
        options = plan.options
        is_meant = options.include or options.exclude or (options.scheme_rules and not options.scheme)
        severity: Severity = "info" if is_meant else "warning"
        message, largest = (
            "a large share of the weights in the blocks stays dense",
            sizes.most_common(1)[0][0],
        )
        found = f"{share:.0%}, such as {largest}"
        plan.findings.append(Finding("blocks-left-dense", severity, message, found=found))


def note_assumed_layout(plan: Plan) -> None:
    """Quantizers split the experts of every family, so only the family can say what the dense form is."""
    source = plan.source
    banks = sorted(set(filter(None, map(plan.family.expert_bank, source.weights))), key=natural_key)
    if banks and not source.stacks and not expert_layout(source.config).is_known:
        message = "how this model type stores dense experts is not known, so they stay one module each"
        fix = "Compare the names with the original's: a loader that wants stacks leaves these experts random."
        plan.findings.append(Finding("family-unknown", "warning", message, tensor=banks[0], fix=fix))


def _objection(plan: Plan, adapter: Adapter, request: Scheme, stacks: list[DenseStack]) -> str | None:
    limits = runtime_limits(plan, adapter.name)
    if objection := adapter.model_objection(plan.source.config):
        return objection
    fitter = Fitter(adapter, plan.target, plan.family, False, plan.options.symmetric, limits)
    shapes = {expert_module(s.block, 0, member): s.member_shape for s in stacks for member in s.stack.members}
    sites = [fitter.site(module, shape) for module, shape in shapes.items()]
    scheme = fitter.spell(request, sites)
    if scheme is None:
        misfit = next((site for site in sites if not fitter.spell(request, [site])), sites[0])
        return fitter.why_not_new(request, misfit)
    biases = {
        f"{expert_module(s.block, 0, member)}.bias": bias
        for s in stacks
        if (bias := bias_of(plan.source, s))
        for member in s.stack.members
    }
    model = replace(plan.source, tensors=biases) if biases else plan.source
    uses = [Use.of(adapter.name, scheme, *entry, model, plan.target.dtype) for entry in shapes.items()]
    deployment = plan.options.deployment
    if plan.options.runtime:
        objections = (find_runtime(plan.options.runtime).objection(use, deployment) for use in uses)
        return next((finding.message for finding in objections if finding), None)
    for runtime in all_runtimes().values():
        if runtime.builds_models and not any(runtime.objection(use, deployment) for use in uses):
            return None
    return f"no runtime loads this model's experts from {adapter.name} in this scheme"


def _working_way(plan: Plan, request: Scheme, stacks: list[DenseStack]) -> str | None:
    """The options of a conversion that does quantize these experts, with the user's scheme if possible."""
    readers = [runtime for runtime in all_runtimes().values() if plan.adapter.name in runtime.formats]
    # A format for other runtimes altogether is of no use to whoever asked for this one.
    akin = [n for n in writable_formats() if not readers or any(n in each.formats for each in readers)]
    adapters = [ADAPTERS[name] for name in dict.fromkeys((plan.adapter.name, *akin))]
    for adapter in adapters:
        if not _objection(plan, adapter, request, stacks):
            return f"--to {adapter.name}"
    for adapter in adapters:
        for name in (adapter.default_scheme, *_OTHER_SCHEMES):
            if not _objection(plan, adapter, parse_scheme(name), stacks):
                return f"--to {adapter.name} --scheme {name}"
    return None
