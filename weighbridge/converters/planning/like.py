"""`--like`: planning a dense model into the schemes, and where possible the codes, of a quantized one."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.fused_units import units
from weighbridge.converters.planning.plan import Plan, Recipe, Step
from weighbridge.converters.planning.planner import make_plan
from weighbridge.converters.quantizing.old_parameters import FP4_HEADROOM, column_order
from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Site
from weighbridge.formats.common.experts import split_like
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.stacked_codes import with_members_apart
from weighbridge.formats.registry import declared_method, detect
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import MANTISSA_BITS, Array
from weighbridge.ir.findings import Finding, RefusedError, WeighbridgeError
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import Fidelity, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import convert, converted
from weighbridge.kernels.quantize import Rounding, fitted_global_scale
from weighbridge.storage.source import Source
from weighbridge.verifiers.alignment import aligned_items


def adapter_like(original: Source) -> Adapter:
    adapter = detect(original, declared_method(original))
    if not adapter.writable:
        raise WeighbridgeError(
            f"{original.origin.label} is {adapter.name}, which can be read but not written. "
            "Add --to FORMAT to get its schemes and choice of layers in another format."
        )
    return adapter


def plan_like(tuned: Checkpoint, adapter: Adapter, options: ConvertOptions, single_file: bool) -> Plan:
    """Plans the model with the original's codes, and then gives new ones to the matrices that changed."""
    original = options.like
    assert original is not None
    if tuned.weights:
        raise WeighbridgeError(
            f"--like quantizes a dense model, and {tuned.origin.label} is {tuned.format}. "
            "Convert it with --to dense first."
        )
    if not original.weights:
        raise WeighbridgeError(
            f"--like needs a checkpoint with quantized weights, and {original.origin.label} has none"
        )
    if adapter.stores_dense_only:
        raise WeighbridgeError(f"{adapter.name} holds no quantized weights: leave out --like")
    tuned = _respelled(with_members_apart(split_like(tuned, original)), original)
    old, findings = _counterparts(tuned, original)
    matrices = {module: tuned.tensors[f"{module}.weight"] for module in old}
    matrices |= {module: transposed(matrices[module]) for module in old if old[module].transposed}
    bounds = {module: _rounding(matrices[module], weight, original.dtype) for module, weight in old.items()}
    for module, weight in old.items():
        # The model's bias has been through the output transform, which would then be applied to it again.
        if weight.output_transform and (bounds[module] is None or f"{module}.bias" in tuned.tensors):
            scheme = replace(weight.scheme, output_transform=None)
            old[module], bounds[module] = replace(weight, scheme=scheme, output_transform=None), None
    plan = make_plan(
        _with_codes(tuned, original, old), adapter, replace(options, keep_bits=True), single_file
    )
    plan.findings += findings
    for module in old.keys() - plan.result.weights.keys():
        _leave_to_the_model(plan, module, matrices[module])
    changed = {module for module in plan.result.weights if bounds[module] is None}
    _add_recipes(plan, changed, matrices)
    for module in plan.result.weights:
        step = plan.steps[module]
        if bound := bounds[module]:
            fidelity = Fidelity.worst(step.fidelity, Fidelity.ROUNDED)
            plan.steps[module] = replace(step, fidelity=fidelity, bound=step.bound + bound)
    _note_what_was_kept(plan, len(old))
    plan.demand_consent()
    return plan


def _respelled(tuned: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Servers want the published names, and transformers saves some models under others."""
    items = aligned_items(original, tuned, headers_only=True)[1]
    names, matrices = {id(item): name for name, item in items.items()}, set(dense_matrices(tuned))
    tensors = {}
    for name, tensor in tuned.tensors.items():
        ending = ".weight" if name.removesuffix(".weight") in matrices else ""
        is_known = name.removesuffix(ending) in items or id(tensor) not in names
        tensors[name if is_known else names[id(tensor)] + ending] = tensor
    return replace(tuned, tensors=tensors)


def _counterparts(tuned: Checkpoint, original: Checkpoint) -> tuple[dict[str, Weight], list[Finding]]:
    """The original's weights, by the names that the dense model has for their modules."""
    found, theirs = {}, aligned_items(tuned, original, headers_only=True)[1]
    message = "the original has no such layer, so it is written dense"
    findings = [
        Finding("left-dense", "warning", message, tensor=module)
        for module in filter(family_of(tuned.config).is_block_linear, dense_matrices(tuned))
        if module not in theirs
    ]
    for module, weight in theirs.items():
        if not isinstance(weight, Weight):
            continue
        matrix = tuned.tensors.get(f"{module}.weight")
        if matrix is None:
            message = "the original quantizes this layer, and the model has no such matrix"
            findings.append(Finding("original-layer-absent", "warning", message, tensor=module))
        elif matrix.shape != weight.dense_shape:
            raise RefusedError(
                f"{module} is {list(matrix.shape)} in {tuned.origin.label} and {list(weight.dense_shape)} in "
                f"{original.origin.label}. --like needs two models of one shape: name a --scheme instead."
            )
        else:
            found[module] = weight
    if not found:
        raise RefusedError(
            f"{tuned.origin.label} has none of the layers that {original.origin.label} quantizes, "
            f"such as {next(iter(original.weights))}"
        )
    return found, findings


def _rounding(matrix: Tensor, weight: Weight, original_dtype: str) -> float | None:
    """The relative rounding that makes the matrix of the weight. None: it has changed in some other way."""
    decoded = Decoded(weight)
    if decodes_exactly(weight) and _equal(matrix, decoded):
        return 0.0
    # Training often widens a 16-bit model to float32, and saves it so.
    for dtype in dict.fromkeys((matrix.dtype, original_dtype)):
        if dtype != "F64" and _equal(matrix, converted(decoded, dtype)):
            return 2.0 ** -(MANTISSA_BITS[dtype] + 1)
    return None


def _equal(first: Tensor, second: Tensor) -> bool:
    """Where they are not, the first row nearly always shows it."""

    def rows_equal(start: int, values: Array) -> bool:
        wanted = convert(second.read_rows(start, start + len(values)), second.dtype, "F32")
        return bool(np.array_equal(convert(values, first.dtype, "F32"), wanted))

    start = 0
    if not rows_equal(0, first.read_rows(0, 1)):
        return False
    for tile in first.tiles():
        if not rows_equal(start, tile):
            return False
        start += len(tile)
    return True


def _with_codes(tuned: Checkpoint, original: Checkpoint, old: dict[str, Weight]) -> Checkpoint:
    parents = {weight.name.rpartition(".")[0]: module.rpartition(".")[0] for module, weight in old.items()}
    cache = original.kv_cache
    if cache is not None:
        named = ((*name.rpartition("."), scale) for name, scale in cache.tensors.items())
        cache = replace(cache, tensors={parents.get(at, at) + dot + part: s for at, dot, part, s in named})
    replaced = {f"{module}.weight" for module in old}
    return replace(
        tuned,
        weights={module: replace(weight, name=module) for module, weight in old.items()},
        tensors={name: tensor for name, tensor in tuned.tensors.items() if name not in replaced},
        kv_cache=cache,
        unknown_settings=original.unknown_settings,
        stacks=tuned.stacks | original.stacks,
        dialect=original.dialect,
        model_id=tuned.model_id or tuned.origin.hub_id or original.model_id,
    )


def _leave_to_the_model(plan: Plan, module: str, matrix: Tensor) -> None:
    """Where the original's codes are not written, the model's own matrix is the source."""
    name = f"{module}.weight"
    own = transposed(matrix) if plan.source.weights.pop(module).transposed else matrix
    plan.source.tensors[name] = own
    if module in plan.recipes:
        plan.recipes[module] = replace(plan.recipes[module], source=matrix)
    elif name in plan.result.tensors:
        plan.result.tensors[name] = converted(own, plan.target.dtype)


def _add_recipes(plan: Plan, changed: set[str], matrices: dict[str, Tensor]) -> None:
    weights = plan.result.weights
    schemes = {module: weight.scheme for module, weight in weights.items()}
    for unit in units(plan, weights, schemes):
        if any(_shared_part(schemes[module]) != schemes[module] for module in changed.intersection(unit)):
            changed.update(unit)
    for siblings in plan.adapter.global_scale_sets(plan.result.config, list(weights)):
        growth = _growth(plan, changed.intersection(siblings), matrices)
        for module in (module for module in siblings if module in changed or growth > 1):
            old = weights.pop(module)
            scheme = replace(_shared_part(old.scheme), reordered=column_order(old) is not None)
            is_expert = plan.family.expert_bank(module) is not None
            if objection := plan.adapter.objection(scheme, Site(*old.shape, plan.target, expert=is_expert)):
                raise RefusedError(
                    f"{module} has changed, and cannot get new codes like its old ones: {objection}"
                )
            multiplier = float(old.global_scale.multipliers().max()) * growth if old.global_scale else None
            plan.recipes[module] = Recipe(
                module, matrices[module], scheme, multiplier, old.input_scale, old, old.transposed
            )
            plan.steps[module] = Step(str(scheme), Fidelity.LOSSY, note="gets new codes")
            _leave_to_the_model(plan, module, matrices[module])


def _shared_part(scheme: Scheme) -> Scheme:
    """The nearest scheme for which new codes can be made. Siblings must have it too."""
    return replace(
        scheme,
        zero=scheme.zero and "int",
        global_scale=scheme.global_scale and "tensor",
        scale_dtype="F8_E4M3" if scheme.scale_dtype == "F8_E5M3" else scheme.scale_dtype,
    )


def _growth(plan: Plan, changed: Iterable[str], matrices: dict[str, Tensor]) -> float:
    """The power of two by which fused siblings' global scale must grow. That moves no unchanged weight."""
    needed = 1.0
    for module in changed:
        old = plan.result.weights[module]
        scheme = _shared_part(old.scheme)
        is_fixed = plan.adapter.fixed_global_scale(scheme, plan.target) is not None
        if old.global_scale and scheme.scale_dtype == "F8_E4M3" and not is_fixed:
            peak = max(map(abs, Rounding(module, matrices[module], scheme, old.input_transform).extremes()))
            ratio = fitted_global_scale(scheme, peak) / float(old.global_scale.multipliers().max())
            needed = max(needed, ratio if peak and FP4_HEADROOM < ratio < math.inf else 1.0)
    return float(2 ** math.ceil(math.log2(needed)))


def _note_what_was_kept(plan: Plan, total: int) -> None:
    message = "layers that did not change have the original's codes"
    found = f"{len(plan.result.weights):,} of {total:,}"
    plan.findings.append(Finding("original-codes-kept", "info", message, found=found))
    has_scales = any(weight.input_scale for weight in plan.result.weights.values())
    has_scales |= any(recipe.input_scale for recipe in plan.recipes.values())
    if plan.recipes and (has_scales or (plan.result.kv_cache and plan.result.kv_cache.tensors)):
        message = "the static activation and KV-cache scales were calibrated for the original's weights"
        fix = "If the model has moved far, name a --scheme and pass --calibration FILE instead."
        plan.findings.append(Finding("original-scales-kept", "warning", message, fix=fix))
