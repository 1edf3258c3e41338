"""Which matrices the options ask to be quantized."""

import re
from collections.abc import Collection
from dataclasses import replace

from weighbridge.converters.options import ConvertOptions, SchemeRule
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.planning.stacked_experts import stack_members
from weighbridge.families import Role, family_of
from weighbridge.formats.common.base_model import embedding_name, untied
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, RefusedError, Severity
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.patterns import Patterns


class Matrices:
    """Those of a plan's source, with the experts that could be cut from its stacks."""

    def __init__(self, plan: Plan) -> None:
        source, family, options = plan.source, plan.family, plan.options
        self.plan, self.members = plan, stack_members(plan)
        self._all = {*source.weights, *dense_matrices(source), *self.members}
        # A tied head has no tensor, and is a matrix all the same.
        names = [*self._all, *{dense.tensor_name for dense in self.members.values()}, family.head]
        ruled = Patterns(rule.pattern for rule in options.scheme_rules)
        for option, given in (
            ("--include", options.include),
            ("--exclude", options.exclude),
            ("--scheme", ruled),
        ):
            given.demand_matches(option, "matrix of the model", names)
        linears = set(filter(family.is_block_linear, self._all - source.weights.keys()))
        self._served_dense = set(filter(family.is_served_dense, linears))
        self._usual = source.weights.keys() | (linears - self._served_dense)
        self._usual |= {module for module in self.members if family.role(module) is not Role.TOWER}
        if plan.adapter.holds_only_experts:
            self._usual = set(filter(family.expert_bank, self._usual))
        self._excluded = self._matching(options.exclude)
        # All that a choice asked for, whether or not it may have them.
        self._wanted: set[str] = set()

    def chosen(self, include: Patterns) -> set[str]:
        if not (self._matching(include) if include else self._usual):
            raise RefusedError(
                "no matrix of the model looks like a Linear of a block. Choose some with --include."
            )
        if not include:
            self._wanted |= self._served_dense
        chosen = self._taken(include) if include else self._usual - self._excluded
        if not chosen:
            raise RefusedError("--exclude leaves no layer to quantize")
        return chosen

    def chosen_for(self, rule: SchemeRule) -> set[str]:
        chosen, include = self._taken(Patterns([rule.pattern])), self.plan.options.include
        return chosen & self._taken(include) if include else chosen

    def note_those_left(self, chosen: Collection[str]) -> None:
        for module in sorted(self._wanted.difference(chosen), key=natural_key):
            if module in self._served_dense:
                message = "servers build this layer only dense, so it stays dense"
                fix = "To quantize it all the same, add an --include that matches only such layers."
            else:
                message = (
                    "a pattern matches this matrix, which stays dense: it is not a Linear of a decoder block"
                )
                fix = "To quantize it, add an --include that matches no such Linear."
            self.plan.findings.append(Finding("left-dense", "info", message, tensor=module, fix=fix))

    def _taken(self, patterns: Patterns) -> set[str]:
        """A pattern like `mlp` also matches routers and towers. It takes them if nothing usual matches."""
        family, taken = self.plan.family, set()
        for pattern in patterns:
            matched = self._matching(Patterns([pattern]))
            wanted = kept = matched - self._excluded
            if matched & self._usual:
                kept = {m for m in wanted if m in self._usual or family.is_embedding(m) or family.is_head(m)}
            self._wanted |= wanted - kept
            taken |= kept
        return taken

    def _matching(self, patterns: Patterns) -> set[str]:
        members = self.members
        return {
            module
            for module in (self._all if patterns else ())
            if patterns.search(module) or (module in members and patterns.search(members[module].tensor_name))
        }


def refuse_conv1d(plan: Plan, chosen: Collection[str]) -> None:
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
    """The source, untied if a pattern takes its tied head or embedding: loaders tie only dense tensors."""
    embedding = embedding_name(source) if options.include or options.scheme_rules else None
    if embedding is None or embedding not in source.tensors:
        return source
    family = family_of(source.config)
    stored = filter(family.is_head, (*dense_matrices(source), *source.weights))
    # A wrapper's head lies beside its decoder, wherever the file has that.
    is_beside = embedding.startswith("language_model.model.")
    head = next(stored, None) or "language_model." * is_beside + family.head.removeprefix("language_model.")
    ends = (embedding.removesuffix(".weight"), head)
    name = f"{head}.weight"
    is_stored = name in source.tensors or head in source.weights
    is_chosen = any(map(options.singles_out, ends))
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
