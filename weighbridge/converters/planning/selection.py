"""What the options ask to be quantized, and to which scheme."""

import re
from dataclasses import replace

from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.stacked_experts import split_chosen, stack_members, unservable
from weighbridge.families import Role, family_of
from weighbridge.formats.common.base_model import embedding_name, untied
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, RefusedError, Severity, WeighbridgeError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import FP4, Scheme, TransformKind

_USUAL_TRANSFORM_SIZE = 32


def requested_scheme(plan: Plan) -> Scheme | None:
    """The user's scheme, or the target's default for a dense model. None: the codes are to be kept."""
    name, options = plan.options.scheme, plan.options
    if name is None:
        if options.calibration:
            raise WeighbridgeError("--calibration needs a --scheme, such as nvfp4, fp8-static or w4a16-g128")
        if plan.source.weights or plan.adapter.holds_unquantized:
            if options.include or options.exclude:
                raise WeighbridgeError(
                    "--include and --exclude choose what --scheme quantizes: name a scheme"
                )
            return None
        name = plan.adapter.default_scheme
        if not options.allow_lossy:
            raise RefusedError(
                f"{plan.source.origin.label} is not quantized, so converting it to {plan.adapter.name} is "
                f"lossy. Name a scheme, such as --scheme {name}, or pass --allow-lossy to get that one."
            )
    scheme = parse_scheme(dict(plan.adapter.scheme_aliases).get(name.strip().lower(), name))
    if options.transform == "identity":
        return scheme
    if scheme.input_transform:
        raise WeighbridgeError(f"--scheme {name} has its own transform: leave out --transform")
    size = scheme.cell_columns if scheme.element == FP4 else _USUAL_TRANSFORM_SIZE
    kind = TransformKind("per-block" if options.transform == "wush" else "hadamard", size)
    return replace(scheme, input_transform=kind)


def chosen_modules(plan: Plan, request: Scheme) -> set[str]:
    """Stacked experts that are among them get split, in the plan's source and in its result."""
    source, include, exclude = plan.source, plan.options.include, plan.options.exclude
    members = stack_members(plan)
    modules = {*source.weights, *dense_matrices(source), *members}

    def matches(pattern: re.Pattern[str], module: str) -> bool:
        return bool(
            pattern.search(module) or (module in members and pattern.search(members[module].tensor_name))
        )

    for option, pattern in (("--include", include), ("--exclude", exclude)):
        # A tied head has no tensor, and is a matrix all the same.
        if pattern and not any(matches(pattern, module) for module in (*modules, plan.family.head)):
            raise WeighbridgeError(f"{option} {pattern.pattern!r} matches no matrix of the model")
    linears = set(filter(plan.family.is_block_linear, modules - source.weights.keys()))
    served_dense = set(filter(plan.family.is_served_dense, linears))
    usual = source.weights.keys() | (linears - served_dense)
    usual |= {module for module in members if plan.family.role(module) is not Role.TOWER}
    if plan.adapter.holds_only_experts:
        usual = set(filter(plan.family.expert_bank, usual))
    matched = usual if include is None else {module for module in modules if matches(include, module)}
    if not matched:
        raise RefusedError(
            "no matrix of the model looks like a Linear of a block. Choose some with --include."
        )
    wanted = {module for module in matched if not (exclude and matches(exclude, module))}
    chosen = wanted
    # A pattern like `mlp` also matches routers and towers. It takes those only if no usual layer matches.
    if matched & usual:
        chosen = {m for m in wanted if m in usual or plan.family.is_embedding(m) or plan.family.is_head(m)}
    if not chosen:
        raise RefusedError("--exclude leaves no layer to quantize")
    _refuse_conv1d(plan, chosen)
    for module in sorted(
        (served_dense if include is None else wanted & served_dense) - chosen, key=natural_key
    ):
        message = "servers build this layer only dense, so it stays dense"
        fix = "To quantize it all the same, convert again with an --include that matches only such layers."
        plan.findings.append(Finding("left-dense", "info", message, tensor=module, fix=fix))
    for module in sorted(wanted - chosen - served_dense, key=natural_key):
        message = "--include matches this matrix, which stays dense: it is not a Linear of a decoder block"
        fix = "To quantize it, convert again with an --include that matches no such Linear."
        plan.findings.append(Finding("left-dense", "info", message, tensor=module, fix=fix))
    if include is None:
        stacks = dict.fromkeys(dense for module, dense in members.items() if module in chosen)
        staying = unservable(plan, request, stacks)
        plan.findings += staying.values()
        chosen = {module for module in chosen if members.get(module) not in staying}
    split_chosen(plan, members, chosen)
    return chosen


def _refuse_conv1d(plan: Plan, chosen: set[str]) -> None:
    if not plan.adapter.serves_conv1d and (
        module := min(filter(plan.family.is_transposed, chosen), default=None)
    ):
        others = " or ".join(f"--to {name}" for name, adapter in ADAPTERS.items() if adapter.serves_conv1d)
        raise RefusedError(
            f"{module} is stored transposed (Conv1D), and no loader reads such a layer from "
            f"{plan.adapter.name}. Use {others}."
        )


def note_unknown_family(plan: Plan) -> None:
    """Only a choice of layers rests on the assumptions by itself, so only that is warned of."""
    family = plan.family
    if family.is_known and not (family.entry.architecture or family.entry.parts):
        message = (
            "only the decoder's type is known, so towers and projectors were told from it by their names"
        )
        plan.findings.append(Finding("family-unknown", "info", message, found=family.model_type))
    if family.is_known or not plan.source.config:
        return
    message = (
        "the model type is not known, so names were followed: a matrix in a numbered block is taken for a "
        "Linear stored as [out, in], unless it is named like an embedding, a router or a tower, and "
        "projections with the usual names are taken to be fused"
    )
    severity: Severity = "warning" if plan.recipes and plan.requested else "info"
    fix = "Check the layers that --dry-run lists, and adjust them with --include and --exclude."
    found = plan.family.model_type or "no model_type"
    plan.findings.append(
        Finding("family-unknown", severity, message, found=found, fix=fix if plan.requested else None)
    )


def with_head_apart(source: Checkpoint, options: ConvertOptions) -> Checkpoint:
    """The source, untied if --include takes its tied head or embedding: loaders tie only dense tensors."""
    include, exclude = options.include, options.exclude
    embedding = embedding_name(source) if include else None
    if include is None or embedding is None or embedding not in source.tensors:
        return source
    family = family_of(source.config)
    stored = filter(family.is_head, (*dense_matrices(source), *source.weights))
    # A wrapper's head lies beside its decoder, wherever the file has that.
    is_beside = embedding.startswith("language_model.model.")
    head = next(stored, None) or "language_model." * is_beside + family.head.removeprefix("language_model.")
    ends = (embedding.removesuffix(".weight"), head)
    name = f"{head}.weight"
    is_stored = name in source.tensors or head in source.weights
    is_chosen = any(include.search(end) and not (exclude and exclude.search(end)) for end in ends)
    # Of a type that is not known, a model that generates text without a head can only be tied.
    generates = re.search("ForCausalLM|ForConditionalGeneration", str(source.config.get("architectures")))
    if not (is_chosen and (family.ties_head or (family.ties_head is None and generates and not is_stored))):
        return source
    message = "the head is untied from the embedding, since one of them is quantized"
    return replace(
        source,
        config=untied(source.config),
        tensors=source.tensors if is_stored else source.tensors | {name: source.tensors[embedding]},
        derived=source.derived | ({name} if embedding in source.derived and not is_stored else set()),
        notes=[*source.notes, Finding("head-untied", "warning", message, tensor=name)],
    )
