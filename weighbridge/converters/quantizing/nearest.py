"""New codes for the modules of a plan, by rounding to nearest."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from weighbridge.converters.planning.plan import Plan, Recipe
from weighbridge.converters.quantizing.old_parameters import FP4_HEADROOM, column_order, rounding_like
from weighbridge.converters.quantizing.rounded import Bands
from weighbridge.converters.quantizing.spool import Spool
from weighbridge.execution.progress import progress
from weighbridge.execution.runner import Runner, batches
from weighbridge.execution.slots import taking_turns
from weighbridge.formats.adapter import Adapter, Target
from weighbridge.ir.dtypes import Array, ceil_div, to_float
from weighbridge.ir.findings import Finding
from weighbridge.ir.rotor import rotor
from weighbridge.ir.tensor import InMemory, Tensor, constant, spans
from weighbridge.ir.transform import Transform, hadamard
from weighbridge.ir.weight import Codes, Factor, Packing, Weight
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.gpu.device import Gpu
from weighbridge.kernels.quantize import Rounding, fitted_global_scale, stored_columns
from weighbridge.reports.model import Check
from weighbridge.storage.containers.stored import reading_ahead

_SUBSPACE_STEPS = 3
_SPARE_DIRECTIONS = 8
_ERROR_TILE_WEIGHTS = 1 << 19
_PLACEHOLDER_GLOBAL_SCALE = 0.1
_BYTES_A_TASK, _LEAST_COST = 1 << 25, 1 << 18


@dataclass(frozen=True)
class NewWeights:
    """The weights that replace or complete those of a plan, and what was measured in making them."""

    weights: dict[str, Weight]
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def requantize(plan: Plan, spool: Spool, runner: Runner, streamed: bool = False) -> NewWeights:
    """The weights round their rows as they are written. Only what needs a whole matrix is done now."""
    sets = plan.adapter.global_scale_sets(plan.result.config, plan.recipes)
    siblings = ([plan.recipes[module] for module in modules] for modules in sets)
    tasks = batches(siblings, lambda recipes: max(_source_bytes(recipes), _LEAST_COST), _BYTES_A_TASK)
    prepare = partial(_prepare, plan.adapter, plan.target, plan.options.device, spool, streamed)
    weights = {}
    with progress("measuring", _source_bytes(plan.recipes.values())) as advance:
        for results in runner.map(prepare, tasks):
            weights.update({weight.name: weight for weight in results})
            advance(_source_bytes(plan.recipes[weight.name] for weight in results))
    return NewWeights(weights)


def is_spooled(recipe: Recipe, streamed: bool) -> bool:
    """Whether rounding is too dear to repeat for the read-back, so that its result waits in a file."""
    scheme = recipe.scheme
    return (
        streamed or bool(scheme.residual_rank or scheme.input_transform) or scheme.element.kind == "codebook"
    )


def _source_bytes(recipes: Iterable[Recipe]) -> int:
    return sum(recipe.source.nbytes for recipe in recipes)


def placeholder(recipe: Recipe, adapter: Adapter, target: Target) -> Weight:
    """A weight with the recipe's shapes and dtypes, for laying out the files before the codes exist."""
    scheme, (rows, columns) = recipe.scheme, recipe.source.shape
    width, rank = stored_columns(scheme, columns), scheme.residual_rank
    grid, bits = scheme.grid(rows, width), scheme.element.bits
    return Weight(
        recipe.module,
        (rows, columns),
        scheme,
        Codes(constant("U8", (rows, ceil_div(width * bits, 8)), 0), Packing.STREAM, bits, rows, width),
        constant(scheme.scale_dtype, grid, 1),
        # Not the midpoint, which GGUF would store as no zero point, in fewer bytes than the real ones take.
        zeros=constant("U8", grid, 0) if scheme.zero else None,
        centers=constant(scheme.scale_dtype, grid, 0) if scheme.centered else None,
        codebook=InMemory("F16", np.linspace(-1, 1, 1 << bits))
        if scheme.element.kind == "codebook"
        else None,
        global_scale=global_factor(recipe, recipe.global_scale or _PLACEHOLDER_GLOBAL_SCALE, adapter),
        group_index=recipe.old.group_index if recipe.old and scheme.reordered else None,
        input_transform=fixed_transform(recipe, adapter, target),
        residual=(constant("F16", (rows, rank), 0), constant("F16", (rank, columns), 0)) if rank else None,
        input_scale=recipe.input_scale,
    )


def global_factor(recipe: Recipe, multiplier: float, adapter: Adapter) -> Factor | None:
    """The global scale as the target stores it."""
    divides = adapter.global_divides
    return (
        Factor.of(1 / multiplier if divides else multiplier, divides) if recipe.scheme.global_scale else None
    )


def fixed_transform(recipe: Recipe, adapter: Adapter, target: Target) -> Transform | None:
    """The recipe's transform. One that calibration must fit has its shape here, and no meaning."""
    if recipe.old is not None:
        return recipe.old.input_transform
    kind = recipe.scheme.input_transform
    if kind is None:
        return None
    if kind.recipe is not None:
        return rotor(f"{recipe.module}.weight", *kind.recipe)
    if kind.name == "hadamard":
        return hadamard(kind.size, adapter.hadamard_gain(kind.size, target))
    return Transform(
        kind, constant(target.dtype, (recipe.source.shape[1] // kind.size, kind.size, kind.size), 1)
    )


def _prepare(
    adapter: Adapter, target: Target, gpu: Gpu | None, spool: Spool, streamed: bool, sets: list[list[Recipe]]
) -> list[Weight]:
    weights = []
    with taking_turns([recipe.source.size for recipes in sets for recipe in recipes]), reading_ahead():
        for recipes in sets:
            for recipe, weight in zip(recipes, _round_siblings(adapter, target, gpu, recipes), strict=True):
                kept = spool.keep(weight) if is_spooled(recipe, streamed) else weight
                weights.append(_with_residual(kept, recipe.source, spool) if kept.residual else kept)
    return weights


def _round_siblings(
    adapter: Adapter, target: Target, gpu: Gpu | None, recipes: list[Recipe]
) -> Iterator[Weight]:
    roundings = [Rounding(r.module, r.source, r.scheme, fixed_transform(r, adapter, target)) for r in recipes]
    fitted = [
        rounding
        for rounding, r in zip(roundings, recipes, strict=True)
        if r.scheme.global_scale and r.global_scale is None
    ]
    peak = max((abs(extreme) for rounding in fitted for extreme in rounding.extremes()), default=0.0)
    for recipe, rounding in zip(recipes, roundings, strict=True):
        factor = global_factor(
            recipe, recipe.global_scale or fitted_global_scale(recipe.scheme, peak), adapter
        )
        yield _round(
            rounding, replace(placeholder(recipe, adapter, target), global_scale=factor), recipe, gpu
        )


def _round(rounding: Rounding, shell: Weight, recipe: Recipe, gpu: Gpu | None) -> Weight:
    scheme, old = shell.scheme, recipe.old
    codebook = rounding.fit_codebook() if scheme.element.kind == "codebook" else None
    multiplier = float(shell.global_scale.multipliers()[0]) if shell.global_scale else 1.0
    if old is not None:
        rounding = rounding_like(rounding, old, multiplier)
    is_fitted = scheme.global_scale and recipe.global_scale is None
    rounder = rounding.rounder(multiplier, codebook)
    bands = Bands(
        gpu.rounder(rounder) if gpu else rounder,
        scheme.scale_dtype,
        None if is_fitted else multiplier * (FP4_HEADROOM if old else 1),
        column_order(old) if old else None,
    )
    return replace(bands.fill(shell), codebook=None if codebook is None else InMemory("F16", codebook))


def _with_residual(weight: Weight, source: Tensor, spool: Spool) -> Weight:
    """The best low-rank match of what rounding left over, by subspace iteration over tiles."""
    (rows, columns), rank = weight.shape, weight.scheme.residual_rank
    rounded = Decoded(replace(weight, scheme=replace(weight.scheme, residual_rank=0), residual=None))
    runs = list(spans(0, rows, _ERROR_TILE_WEIGHTS // columns))

    def error(start: int, stop: int) -> Array:
        return np.asarray(
            to_float(source.read_rows(start, stop), source.dtype) - rounded.read_rows(start, stop)
        )

    basis = np.random.default_rng(0).standard_normal(
        (columns, min(rank + _SPARE_DIRECTIONS, columns)), np.float32
    )
    for _ in range(_SUBSPACE_STEPS):
        basis = np.linalg.qr(
            sum((tile.T @ (tile @ basis) for tile in (error(*run) for run in runs)), np.zeros_like(basis))
        )[0]
    left, sizes, turn = np.linalg.svd(
        np.concatenate([error(*run) @ basis for run in runs]), full_matrices=False
    )
    roots = np.sqrt(sizes[:rank])
    factors = (left[:, :rank] * roots, roots[:, None] * (turn[:rank] @ basis.T))
    first, second = (
        spool.store(f"{weight.name}.residual{n}", InMemory("F16", part)) for n, part in enumerate(factors)
    )
    return replace(weight, residual=(first, second))
