"""One layer on trial: its products, and its weights one by one, against the reference decoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from weighbridge.ir.dtypes import MANTISSA_BITS, Array
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import Element
from weighbridge.ir.tensor import spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.packed import Matrix

# Tolerances, in units of `rounding_unit`. Clean kernels stay under about a third of each.
RELATIVE_UNITS, MAX_UNITS = 4, 32
# What a few float32 operations may lose, and the smallest value that they do not flush to zero.
_FLOAT32_SLACK, _FLOAT32_TINY = 2.0**-21, 2.0**-126
_SMALLEST_NORMAL = {"F32": _FLOAT32_TINY, "BF16": _FLOAT32_TINY, "F16": 2.0**-14}
_FEWEST_TOKENS = 8


class Candidate(ABC):
    """A layer as one backend runs it. Matrices are float64, on the device where the comparison is made."""

    dtype: str
    batches: tuple[int, ...]
    # How often a weight is rounded to `dtype` before the last time, and how far it may be off besides.
    extra_roundings = 0
    weight_slack = 0.0
    quantizes_inputs = False
    # The error of a weight with a center is judged by the largest among this many weights around it.
    neighbourhood = 1 << 16

    def __init__(self, weight: Weight, bias: Array | None) -> None:
        self.weight, self.bias = weight, bias

    @abstractmethod
    def place(self, values: Array) -> Matrix: ...

    @abstractmethod
    def zeros(self, rows: int, columns: int) -> Matrix: ...

    @abstractmethod
    def nearest(self, values: Matrix) -> Matrix:
        """The nearest values of `dtype`."""

    @abstractmethod
    def forward(self, inputs: Matrix, batch: int) -> Matrix:
        """The layer's outputs, computed `batch` tokens at a time."""

    @abstractmethod
    def read_back(self, start: int, stop: int) -> Iterator[Matrix]:
        """Rows of Q as the kernel sees them, once for each way that it has of reading them."""

    @abstractmethod
    def reference(self) -> Iterator[tuple[int, Matrix]]:
        """Bands of Q with their first rows, from a decoder that shares no code with the kernel.

        The caller may change a band, and is done with it when it asks for the next.
        """

    def all_within(self, exact: Matrix, start: int, relative: float, absolute: float) -> bool:
        """A shortcut: True only if every weight that is read back lies within the margins of `exact`."""
        return False


@dataclass(frozen=True, slots=True)
class WrongWeight:
    row: int
    column: int
    expected: float
    found: float


@dataclass(frozen=True, slots=True)
class Measurement:
    """Errors are relative to the size that an output has for inputs of random sign."""

    unit: float
    # By batch size: the L2 error and the largest one. NaN counts as infinite.
    errors: dict[int, tuple[float, float]]
    wrong_weights: int
    first_wrong: WrongWeight | None

    def failed_batches(self) -> list[int]:
        return [
            batch
            for batch, (relative, largest) in self.errors.items()
            if relative > RELATIVE_UNITS * self.unit or largest > MAX_UNITS * self.unit
        ]


def rounding_unit(dtype: str, columns: int) -> float:
    """One rounding to `dtype`, plus the drift of a float32 sum over a row."""
    return _half_step(dtype) + math.sqrt(columns) * _half_step("F32") / 2


def measure(candidate: Candidate) -> Measurement:
    weight, place = candidate.weight, candidate.place
    rotated = candidate.zeros(max(candidate.batches), weight.used_columns)
    inputs = rotated[:, : weight.shape[1]]
    inputs[:] = candidate.nearest(place(_probes(candidate)))
    # Rounding errors add up like the terms' squares, which a transform can make far larger than the output.
    powers = (rotated**2).mean(0)[None]
    if weight.input_transform:
        blocks = place(weight.input_transform.matrices())
        rotated, powers = _times_transpose(rotated, blocks), _times_transpose(powers, blocks**2)
    unit = rounding_unit(candidate.dtype, weight.used_columns)
    floor = _SMALLEST_NORMAL[candidate.dtype] + candidate.weight_slack / unit
    expected, variance = (candidate.zeros(len(part), weight.shape[0]) for part in (rotated, powers))
    wrong_weights, first_wrong = 0, None
    for start, exact in candidate.reference():
        stop = start + len(exact)
        expected[:, start:stop] = rotated @ exact.T
        count, example = _compare_weights(candidate, exact, start)
        wrong_weights, first_wrong = wrong_weights + count, first_wrong or example
        exact *= exact
        variance[:, start:stop] = powers @ exact.T
    variance = variance + floor**2 * (powers.sum() + 1)
    expected, variance = _finish(candidate, inputs, expected, variance)
    errors = {}
    for batch in candidate.batches:
        tokens = max(batch, _FEWEST_TOKENS)
        squares = (candidate.forward(inputs[:tokens], batch) - expected[:tokens]) ** 2
        sizes = variance[:tokens]
        errors[batch] = _root(squares.mean() / sizes.mean()), _root((squares / sizes).max())
    return Measurement(unit, errors, wrong_weights, first_wrong)


def _compare_weights(candidate: Candidate, exact: Matrix, start: int) -> tuple[int, WrongWeight | None]:
    """A weight is right only if it is what the true value rounds to, give or take earlier roundings."""
    dtype, earlier = candidate.dtype, candidate.extra_roundings * _half_step(candidate.dtype)
    relative = _FLOAT32_SLACK + earlier
    absolute = candidate.weight_slack + earlier * _SMALLEST_NORMAL[dtype] + _FLOAT32_TINY
    if candidate.all_within(exact, start, relative, absolute):
        return 0, None
    magnitude = abs(exact)
    slack = magnitude * relative
    slack += absolute
    if candidate.weight.scheme.centered:  # a center can cancel the rest of a weight, but not its error
        for first, last in spans(0, len(exact), candidate.neighbourhood // exact.shape[1]):
            slack[first:last] += _FLOAT32_SLACK * magnitude[first:last].max()
    low, high = candidate.nearest(exact - slack), candidate.nearest(exact + slack)
    worst: tuple[int, WrongWeight | None] = (0, None)
    for found in candidate.read_back(start, start + len(exact)):
        wrong = ~((found >= low) & (found <= high))
        if wrong.any() and (count := int(wrong.sum())) > worst[0]:
            row, column = divmod(int((wrong * 1).argmax()), exact.shape[1])
            worst = (
                count,
                WrongWeight(start + row, column, float(exact[row, column]), float(found[row, column])),
            )
    return worst


def _finish(candidate: Candidate, inputs: Matrix, outputs: Matrix, variance: Matrix) -> tuple[Matrix, Matrix]:
    """From the product with Q to the layer's output."""
    weight, place = candidate.weight, candidate.place
    if candidate.bias is not None:
        bias = place(candidate.bias)
        outputs, variance = outputs + bias, variance + bias**2
    if weight.output_transform:
        blocks = place(weight.output_transform.matrices())
        outputs, variance = _times_transpose(outputs, blocks), _times_transpose(variance, blocks**2)
    if weight.residual:
        left, right = (place(part.read_floats(np.float64)) for part in weight.residual)
        outputs = outputs + inputs @ right.T @ left.T
        variance = variance + inputs**2 @ (right**2).T @ (left**2).T
    return outputs, variance


def _times_transpose(values: Matrix, blocks: Matrix) -> Matrix:
    runs = values.reshape(len(values), -1, blocks.shape[-1]).swapaxes(0, 1).swapaxes(1, 2)
    return (blocks @ runs).swapaxes(1, 2).swapaxes(0, 1).reshape(values.shape)


def _probes(candidate: Candidate) -> Array:
    """A kernel that quantizes its inputs gets ones that come through all but unchanged."""
    weight = candidate.weight
    scheme = weight.scheme.activations if candidate.quantizes_inputs else None
    values, top_level = _random_inputs(scheme and scheme.element, max(candidate.batches), weight.shape[1])
    if scheme and weight.input_scale:
        values = values * (top_level / abs(values[0, 0]) * weight.input_scale.scale.multipliers()[0])
    if scheme and weight.input_transform:
        values = _times_transpose(values, np.linalg.inv(weight.input_transform.matrices()))
    return values


@lru_cache(maxsize=8)
def _random_inputs(element: Element | None, tokens: int, columns: int) -> tuple[Array, float]:
    """Values of about 1 in size, so that every weight bears on every output.

    For an element they are its levels, scaled, and each group holds the top level, which is also returned.
    """
    rng = np.random.default_rng(columns)
    if element is None:
        top, values = 1.0, rng.uniform(0.5, 1.5, (tokens, columns))
    else:
        positive = levels(element)[: element.midpoint]
        top = float(np.nanmax(positive))
        values = rng.choice(positive[positive >= top / 4], (tokens, columns))
        values[:, ::16] = top
    values *= rng.choice([-1, 1], values.shape) / 2.0 ** math.floor(math.log2(top))
    return values.astype(np.float32), top


def _half_step(dtype: str) -> float:
    return 2.0 ** -(MANTISSA_BITS[dtype] + 1)


def _root(square: Matrix) -> float:
    return math.inf if math.isnan(square) else math.sqrt(square)
