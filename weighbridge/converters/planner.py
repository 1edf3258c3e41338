"""Deciding what becomes of every module. Whatever will be refused is refused here."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from weighbridge.converters.activations import choose_activations
from weighbridge.converters.dense_steps import cast_tensors, fold_bias, make_dense
from weighbridge.converters.fitting import Fitter, reach_exactly
from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.plan import Plan, Recipe, Step
from weighbridge.converters.reach import Reachable, Reached, share_global_scale
from weighbridge.converters.schemes import parse_scheme
from weighbridge.formats.adapter import Adapter, Target
from weighbridge.formats.naming import HEAD, dense_matrices
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint, with_dtype
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import Finding, RefusedError, WeighbridgeError
from weighbridge.ir.modules import fused_sets, is_block_linear, is_embedding, natural_key, serving_unit
from weighbridge.ir.scheme import Fidelity, Scheme, TransformKind
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded

# These store their Linears transposed, and no quantized loader expects that.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_TO_DENSE = "convert --to dense"
_INTEGER_TRANSFORM_SIZE = 32


def make_plan(source: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Plan:
    missing = next((note for note in source.notes if note.code == "base-missing"), None)
    if missing and not (single_file and adapter.name == source.format):
        raise RefusedError(str(missing))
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
    plan = Plan(source, adapter, target, options, result)
    if adapter.stores_dense_only:
        _plan_dense(plan)
    else:
        _QuantizedPlanner(plan).run()
    cast_tensors(plan)
    _plan_the_rest(plan)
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
    return Target(dtype, single_file, model_id or None, options.sidecar)


def _plan_dense(plan: Plan) -> None:
    if plan.options.scheme or plan.options.calibration:
        raise WeighbridgeError(
            f"{plan.adapter.name} holds no quantized weights: leave out --scheme and --calibration"
        )
    for weight in plan.source.weights.values():
        make_dense(plan, weight)
        if weight.scheme.activations or weight.scheme.output_activations:
            message = "activation quantization is dropped: a dense model has none"
            plan.findings.append(Finding("activations-dropped", "warning", message, tensor=weight.name))
    if plan.source.kv_cache:
        plan.result.kv_cache = None
        message = "KV-cache quantization is dropped: a dense model has none"
        plan.findings.append(Finding("kv-cache-dropped", "warning", message))


def _plan_the_rest(plan: Plan) -> None:
    source, result, adapter = plan.source, plan.result, plan.adapter
    if result.kv_cache and (objection := adapter.kv_objection(result.kv_cache)):
        result.kv_cache = None
        plan.lose("the KV cache", objection)
    if objection := adapter.bias_objection():
        for module in (*result.weights, *plan.recipes):
            bias = result.tensors.pop(f"{module}.bias", None)
            if bias is not None and bias.read_floats().any():
                plan.lose(module, objection)
            if bias is not None:
                result.left_out[f"{module}.bias"] = objection
    for module, reason in source.altered.items():
        if module in plan.steps:
            plan.steps[module] = replace(plan.steps[module], fidelity=Fidelity.LOSSY, note=reason)
        # A restored bias is what the user asked for, and a dense model needs no consent to lose activations.
        if f"{module}.bias" not in source.tensors and not adapter.stores_dense_only:
            plan.lose(module, f"the layer {reason}")
    if source.format != adapter.name:
        for name in ADAPTERS[source.format].own_files:
            if result.side_files.pop(name, None):
                result.left_out[name] = f"describes the {source.format} source"


class _QuantizedPlanner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.adapter, self.source, self.options = plan, plan.adapter, plan.source, plan.options
        self.fitter = Fitter(
            plan.adapter,
            plan.target,
            plan.adapter.narrows and not plan.options.keep_bits,
            plan.options.symmetric,
        )
        self.dense = set(dense_matrices(self.source))

    def run(self) -> None:
        request = self._request()
        chosen = self._chosen() if request else set()
        modules = sorted({*self.source.weights, *chosen}, key=natural_key)
        for module in modules:
            if not self._has_room_for(module):
                self._no_room(module, module in chosen)
        for unit in self._units([module for module in modules if self._has_room_for(module)]):
            new = [module for module in unit if module in chosen]
            if request and new:
                self._requantize(new, request)
            if kept := [
                self.fitter.reachable(self.source.weights[module]) for module in unit if module not in chosen
            ]:
                self._carry(kept)
        if not self.plan.result.weights and not self.plan.recipes:
            reasons = (
                f" {self.plan.losses[0].module}: {self.plan.losses[0].reason}." if self.plan.losses else ""
            )
            raise RefusedError(
                f"{self.adapter.name} can hold no layer of this model.{reasons} Use --to dense."
            )
        self._check_sharing()
        self._share_global_scales()

    def _request(self) -> Scheme | None:
        name, options = self.options.scheme, self.options
        if name is None and options.calibration:
            raise WeighbridgeError("--calibration needs a --scheme, such as nvfp4, fp8-static or w4a16-g128")
        if name is None and not self.source.weights:
            name = self.adapter.default_scheme
            if not options.allow_lossy:
                raise RefusedError(
                    f"{self.source.origin.label} is not quantized, so converting it to {self.adapter.name} is lossy. "
                    f"Name a scheme, such as --scheme {name}, or pass --allow-lossy to get that one."
                )
        if name is None:
            return None
        scheme = parse_scheme(name)
        if options.transform != "identity":
            if scheme.input_transform:
                raise WeighbridgeError(f"--scheme {name} has its own transform: leave out --transform")
            size = (
                scheme.cell_columns
                if scheme.element.bits == 4 and scheme.element.kind == "float"
                else _INTEGER_TRANSFORM_SIZE
            )
            scheme = replace(
                scheme,
                input_transform=TransformKind(
                    "per-block" if options.transform == "wush" else "hadamard", size
                ),
            )
        return scheme

    def _chosen(self) -> set[str]:
        include, exclude = self.options.include, self.options.exclude
        modules = {*self.source.weights, *self.dense}
        for option, pattern in (("--include", include), ("--exclude", exclude)):
            if pattern and not any(map(pattern.search, modules)):
                raise WeighbridgeError(f"{option} {pattern.pattern!r} matches no matrix of the model")
        usual = {module for module in modules if is_block_linear(module) or module in self.source.weights}
        # A pattern like `mlp` also matches routers, which are quantized only when no usual layer matches.
        chosen = usual if include is None else set(filter(include.search, modules))
        if include and chosen & usual:
            chosen = {
                module
                for module in chosen
                if module in usual or is_embedding(module) or module.endswith(HEAD)
            }
        chosen = {module for module in chosen if not (exclude and exclude.search(module))}
        if not chosen:
            raise RefusedError(
                "no matrix of the model looks like a Linear of a block. Choose some with --include."
            )
        if self.source.config.get("model_type") in _CONV1D_MODELS:
            raise RefusedError(
                "this model stores its Linears transposed (Conv1D), which no quantized loader reads"
            )
        for name, tensor in self.source.tensors.items():
            if len(tensor.shape) == 3 and ".experts." in name:
                message = "experts that are stacked in one tensor stay dense"
                fix = "Save the model with one module for each expert to quantize them."
                self.plan.findings.append(Finding("left-dense", "warning", message, tensor=name, fix=fix))
        return chosen

    def _has_room_for(self, module: str) -> bool:
        if is_embedding(module):
            return self.adapter.holds_embeddings
        return self.adapter.holds_head or not module.endswith(HEAD)

    def _no_room(self, module: str, asked_for: bool) -> None:
        reason = f"{self.adapter.name} holds no quantized {'embedding' if is_embedding(module) else 'head'}"
        if module not in self.source.weights or (asked_for and self.options.include):
            raise RefusedError(f"{module}: {reason}. Leave it out with --exclude.")
        make_dense(self.plan, self.source.weights[module])
        self.plan.findings.append(
            Finding("left-dense", "warning", f"{reason}, so it is written dense", tensor=module)
        )
        if self.source.weights[module].scheme.activations:
            self.plan.lose(module, f"{reason}, so its activation quantization is lost")

    def _units(self, modules: Iterable[str]) -> list[list[str]]:
        """The modules, grouped by which must, or should, have one scheme."""
        units = defaultdict(list)
        for module in modules:
            units[{"module": module, "model": ""}.get(self.adapter.sharing, serving_unit(module))].append(
                module
            )
        return list(units.values())

    def _carry(self, members: list[Reachable]) -> None:
        """Keep the codes where the target can hold them."""
        reached = self.fitter.keep_codes(members)
        may_differ = len(members) > 1 and not self.adapter.sharing_required
        if may_differ and (reached is None or self._sharing_costs(reached)):
            for member in members:
                self._carry([member])
        elif reached is not None:
            self._keep(reached, None)
        else:
            self._fall_back(members)

    def _sharing_costs(self, reached: list[Reached]) -> bool:
        sources = {self.source.weights[result.weight.name].scheme for result in reached}
        return len(sources) > 1 and any(
            result.bound or self.fitter.activation_objection(result.weight.scheme) for result in reached
        )

    def _keep(self, reached: list[Reached], request: Scheme | None) -> None:
        schemes = {result.weight.scheme for result in reached}
        mixed = (
            self.adapter.sharing_required
            and len({(s.activations, s.output_activations) for s in schemes}) > 1
        )
        for result in reached:
            weight = result.weight
            choice = choose_activations(
                self.plan, self.fitter, weight.name, weight.scheme, request, mixed, True
            )
            output_scale = weight.output_scale if choice.scheme.output_activations else None
            if (choice.scheme, choice.input_scale, output_scale) != (
                weight.scheme,
                weight.input_scale,
                weight.output_scale,
            ):
                weight = replace(
                    weight, scheme=choice.scheme, input_scale=choice.input_scale, output_scale=output_scale
                )
            weight, lost = self.adapter.settle(weight, self.plan.target)
            self.plan.keep(weight, result.bound)
            if choice.needs_calibration:
                self.plan.uncalibrated.append(weight.name)
            if choice.change:
                self.plan.steps[weight.name] = Step(str(weight.scheme), Fidelity.LOSSY, note=choice.change)
            for reason in filter(None, (choice.loss, lost)):
                self.plan.lose(weight.name, reason)

    def _fall_back(self, members: list[Reachable]) -> None:
        blocker, reason = self.fitter.why_not(members)
        way_out = f"name a --scheme, or {_TO_DENSE}"
        if not self.options.allow_lossy:
            blocked = [m.weight.name for m in members if self.fitter.keep_codes([m]) is None] or [blocker]
            for module in blocked:
                self.plan.lose(module, reason, way_out)
            self.plan.result.weights.update({member.weight.name: member.weight for member in members})
            return
        if self.adapter.sharing == "model":
            unfit = [member for member in members if self.fitter.nearest([member]) is None]
            self._give_up_on(unfit)
            if unfit and len(unfit) < len(members):
                self._carry([member for member in members if member not in unfit])
            if unfit:
                return
        scheme = self.fitter.nearest(members)
        if scheme is None:
            self._give_up_on(members)
            return
        mixed = len({member.weight.scheme.activations for member in members}) > 1
        reached = {member.weight.name: reach_exactly(member, scheme) for member in members}
        # New codes in another basis void a calibrated scale, and siblings must then all go without.
        mixed |= any(
            reached[m.weight.name] is None and m.weight.input_transform and m.weight.input_scale
            for m in members
        )
        self._keep_within(list(filter(None, reached.values())), mixed)
        for weight in (member.weight for member in members if reached[member.weight.name] is None):
            wanted = replace(
                scheme,
                activations=weight.scheme.activations,
                output_activations=weight.scheme.output_activations,
            )
            self._add_recipe(weight.name, wanted, None, mixed)
            self.plan.lose(weight.name, f"{reason}, so it is quantized anew")
            if scheme.element.bits < weight.scheme.element.bits:
                message = f"{self.adapter.name} has no scheme with as many bits as the source's"
                self.plan.findings.append(
                    Finding("fewer-bits", "warning", message, tensor=weight.name, found=str(scheme))
                )

    def _keep_within(self, reached: list[Reached], drop_activations: bool) -> None:
        for index, result in enumerate(reached if drop_activations else ()):
            if result.weight.scheme.activations:
                scheme = replace(result.weight.scheme, activations=None)
                reached[index] = replace(
                    result, weight=replace(result.weight, scheme=scheme, input_scale=None)
                )
                self.plan.lose(result.weight.name, "its siblings cannot keep their activation quantization")
        self._keep(reached, None)

    def _give_up_on(self, members: list[Reachable]) -> None:
        for member in members:
            make_dense(self.plan, member.weight)
            self.plan.lose(member.weight.name, f"{self.fitter.why_not([member])[1]}, so it is written dense")

    def _requantize(self, modules: list[str], request: Scheme) -> None:
        sites = {module: self.fitter.site(module, self._shape(module)) for module in modules}
        scheme = self.fitter.spell(request, sites.values())
        if scheme is None and self.options.scheme is None:
            scheme = self.fitter.nearest_to(request, set(sites.values()))
        if scheme is None:
            module = next(
                (name for name in modules if not self.fitter.spell(request, [sites[name]])), modules[0]
            )
            raise RefusedError(
                f"{module}: {self.fitter.why_not_new(request, sites[module])}. Choose another --scheme, or leave the layer out with --exclude."
            )
        transform = scheme.input_transform
        for module in modules if transform and transform.name != "rotor" else ():
            if transform and sites[module].columns % transform.size:
                raise RefusedError(
                    f"{module}: a transform of size {transform.size} does not divide the {sites[module].columns} columns"
                )
        for module in modules:
            weight = self.source.weights.get(module)
            reached = weight and self._already_fits(self.fitter.reachable(weight), scheme)
            if reached:
                self._keep([reached], request)
            else:
                self._add_recipe(module, scheme, request, False)

    def _already_fits(self, member: Reachable, scheme: Scheme) -> Reached | None:
        # A transform that the target holds stays, unless the user asked for another.
        own = replace(scheme, input_transform=member.weight.scheme.input_transform)
        site = self.fitter.site(member.weight.name, member.weight.shape)
        if scheme.input_transform is None and not self.fitter.objection(own, [site]):
            return reach_exactly(member, own)
        return reach_exactly(member, scheme)

    def _add_recipe(self, module: str, scheme: Scheme, request: Scheme | None, mixed: bool) -> None:
        plan, weight = self.plan, self.source.weights.get(module)
        choice = choose_activations(plan, self.fitter, module, scheme, request, mixed, False)
        if weight is not None:
            fold_bias(plan, weight)
        dense = Decoded(weight) if weight else plan.result.tensors.pop(f"{module}.weight")
        fixed = self.adapter.fixed_global_scale(choice.scheme, plan.target)
        plan.recipes[module] = Recipe(module, dense, choice.scheme, fixed, choice.input_scale)
        plan.steps[module] = Step(str(choice.scheme), Fidelity.LOSSY, note="gets new codes")
        if choice.loss:
            plan.lose(module, choice.loss)

    def _shape(self, module: str) -> tuple[int, ...]:
        return (self.source.weights.get(module) or self.source.tensors[f"{module}.weight"]).shape

    def _check_sharing(self) -> None:
        """Servers cannot run a fused layer whose parts differ, as --include or the source may leave them."""
        plan = self.plan
        if not self.adapter.sharing_required or (plan.losses and not self.options.allow_lossy):
            return
        schemes = {name: item.scheme for name, item in (*plan.result.weights.items(), *plan.recipes.items())}
        for unit in self._units(
            [*schemes, *dense_matrices(plan.result)] if self.adapter.sharing == "fused" else schemes
        ):
            kinds = {
                _shared_part(schemes[module], self.adapter) if module in schemes else None for module in unit
            }
            if len(kinds) > 1 and (self.options.scheme or None not in kinds):
                raise RefusedError(
                    f"{unit[0]}: {self.adapter.name} needs one scheme for this layer and its siblings, and they would "
                    "have several. Choose them all, or none, with --include and --exclude."
                )
            for module in (
                [module for module in unit if module in plan.result.weights] if len(kinds) > 1 else ()
            ):
                del plan.result.weights[module]
                make_dense(plan, self.source.weights[module])
                plan.lose(module, "servers fuse it with a dense layer, so it must be dense too", _TO_DENSE)

    def _share_global_scales(self) -> None:
        weights = self.plan.result.weights
        if self.adapter.shares_global_scale:
            for siblings in fused_sets(name for name, weight in weights.items() if weight.global_scale):
                weights.update(_by_name(share_global_scale([weights[name] for name in siblings])))


def _shared_part(scheme: Scheme, adapter: Adapter) -> Scheme:
    return (
        replace(scheme, input_transform=None, residual_rank=0, reordered=False)
        if adapter.sharing == "model"
        else scheme
    )


def _by_name(weights: Collection[Weight]) -> dict[str, Weight]:
    return {weight.name: weight for weight in weights}
