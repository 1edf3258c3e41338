"""From a recipe and its layer's curvature to a finished weight."""

from dataclasses import dataclass, replace

import numpy as np

from weighbridge.converters.planning.plan import Plan, Recipe
from weighbridge.converters.quantizing.calibration.curvature import Curvature, fits_transform
from weighbridge.converters.quantizing.calibration.gptq import Rounded, round_matrix
from weighbridge.converters.quantizing.calibration.wush import fit_block
from weighbridge.converters.quantizing.nearest import fixed_transform, global_factor, placeholder
from weighbridge.ir.dtypes import Array, to_float
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.scheme import WHOLE
from weighbridge.ir.tensor import InMemory, spans
from weighbridge.ir.transform import Transform, hadamard
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import recode
from weighbridge.kernels.decode import multiply_blocks
from weighbridge.kernels.dense import convert
from weighbridge.kernels.encode import CellParameters, largest_level
from weighbridge.kernels.quantize import Rounding, fitted_global_scale

# GPTQ moves weights, and may prefer a scale above the plain one.
_GPTQ_HEADROOM = 2.0
# Weights that stray further than this, against rounding to nearest and against their own norm, fit the text
# and little else. The layer is then done again with more damping.
_ERROR_GROWTH, _LARGEST_ERROR, _MOST_DAMPING = 2.5, 0.8, 50.0
_SCALE_LIMITS = {"F16": 65504.0, "F8_E4M3": 448.0}


@dataclass(frozen=True)
class Draft:
    """A module that is ready to be rounded. `peak` is its largest magnitude behind the transform."""

    recipe: Recipe
    rounding: Rounding
    peak: float
    # None: it is rounded to nearest.
    curvature: Curvature | None


def draft(plan: Plan, recipe: Recipe, curvature: Curvature | None, gptq: bool) -> Draft:
    rounding = Rounding(recipe.module, recipe.source, recipe.scheme)
    transform = fixed_transform(recipe, plan.adapter, plan.target)
    if fits_transform(recipe.scheme):
        rounding.extremes()  # raises on weights that are not finite
        transform = _wush_transform(recipe, curvature, plan.target.dtype)
    rounding = replace(rounding, transform=transform)
    return Draft(recipe, rounding, max(map(abs, rounding.extremes())), curvature if gptq else None)


def fit_multiplier(recipe: Recipe, siblings: list[Draft]) -> float:
    peak = max(each.peak * (_GPTQ_HEADROOM if each.curvature else 1) for each in siblings)
    return recipe.global_scale or fitted_global_scale(recipe.scheme, peak)


def finish(plan: Plan, module: Draft, multiplier: float) -> Weight:
    recipe, scheme, transform = module.recipe, module.recipe.scheme, module.rounding.transform
    factor = global_factor(recipe, multiplier, plan.adapter)
    multiplier = float(factor.multipliers()[0]) if factor else 1.0
    reach = largest_level(scheme.element) / (2 if scheme.element.kind == "int" else 1)
    if module.peak > 1.001 * reach * multiplier * _SCALE_LIMITS.get(scheme.scale_dtype, np.inf):
        raise RefusedError(
            f"{recipe.module}: the weights are too large for the scales that the target stores"
        )
    if module.curvature is None:
        codes, grid = _nearest(module.rounding, multiplier)
        rounded = Rounded(codes, grid.scales, grid.zeros, centers=grid.centers)
    else:
        rounded = _gptq(module, module.curvature, multiplier, plan.target.dtype)
    if transform is not None and rounded.transforms is not None:
        transform = replace(transform, blocks=InMemory(plan.target.dtype, rounded.transforms))
    shell = placeholder(recipe, plan.adapter, plan.target)
    stream = recode(rounded.codes, shell.codes.columns, 8, scheme.element.bits, 0)
    return replace(
        shell,
        codes=replace(shell.codes, tensor=InMemory("U8", stream)),
        scales=InMemory(scheme.scale_dtype, rounded.scales),
        zeros=None if rounded.zeros is None else InMemory("U8", rounded.zeros),
        centers=None if rounded.centers is None else InMemory(scheme.scale_dtype, rounded.centers),
        global_scale=factor,
        input_transform=transform,
    )


def _gptq(module: Draft, curvature: Curvature, multiplier: float, dtype: str) -> Rounded:
    scheme, transform, values = module.recipe.scheme, module.rounding.transform, _read(module.recipe)
    peak = max(float(values.max()), -float(values.min()))
    if transform is not None and not fits_transform(scheme):
        values = multiply_blocks(values, np.linalg.inv(transform.matrices()).astype(np.float32))
    allowed = min(
        _ERROR_GROWTH**2 * _error_of_nearest(module.recipe, values),
        _LARGEST_ERROR**2 * float(np.einsum("ij,ij->", values, values, dtype="f8")),
    )
    fixed = None if scheme.granularity == "group" else _nearest(module.rounding, multiplier)[1]
    while True:
        rounded = round_matrix(values, curvature, scheme, multiplier, dtype, fixed)
        if (
            rounded.squared_error <= allowed and rounded.worst_error <= peak
        ) or curvature.damping > _MOST_DAMPING:
            return rounded
        curvature = curvature.stiffened(10)


def _error_of_nearest(recipe: Recipe, values: Array) -> float:
    """The squared error of plain rounding, for values that have passed through any fixed transform."""
    scheme = recipe.scheme
    # Weights that were quantized before lie on the grid until a transform mixes them. Any mixing will do.
    mixer = hadamard(scheme.cell_columns) if fits_transform(scheme) else None
    plain = Rounding(recipe.module, InMemory("F32", values), replace(scheme, input_transform=None), mixer)
    return plain.nearest_error()


def _read(recipe: Recipe) -> Array:
    return convert(recipe.source.read(), recipe.source.dtype, "F32")


def _wush_transform(recipe: Recipe, curvature: Curvature | None, dtype: str) -> Transform:
    """Fitted to the weights as they are. GPTQ fits each block again, once it has moved it."""
    kind, values = recipe.scheme.input_transform, _read(recipe)
    assert kind is not None
    size, width = kind.size, values.shape[1]
    factors = np.tile(np.eye(size), (width // size, 1, 1))
    if curvature is not None:
        diagonal = curvature.factor.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2)
        factors[curvature.order[::size] // size] = diagonal.permute(2, 0, 1).cpu().numpy()
    blocks = [
        fit_block(values[:, start:stop].T, factor, dtype)
        for (start, stop), factor in zip(spans(0, width, size), factors, strict=True)
    ]
    return Transform(kind, InMemory(dtype, np.stack(blocks)))


def _nearest(rounding: Rounding, multiplier: float) -> tuple[Array, CellParameters]:
    """The codes, and the parameters in the shape of the scheme's grid."""
    scheme, tiles = rounding.scheme, list(rounding.tiles(multiplier))
    cells = [tile.parameters for tile in (tiles[:1] if scheme.cell_rows == WHOLE else tiles)]
    grid = scheme.grid(*rounding.shape)
    scales = np.concatenate([cell.scales for cell in cells]).reshape(grid)
    zeros = [cell.zeros for cell in cells if cell.zeros is not None]
    centers = [cell.centers for cell in cells if cell.centers is not None]
    steps = to_float(scales, scheme.scale_dtype) * np.float32(multiplier)
    offsets = (np.concatenate(parts).reshape(grid) if parts else None for parts in (zeros, centers))
    parameters = CellParameters(scales, steps, *offsets)
    return np.concatenate([tile.codes for tile in tiles]), parameters
