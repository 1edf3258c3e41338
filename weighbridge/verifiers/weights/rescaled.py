"""AWQ and SmoothQuant move factors from a norm or a Linear's rows into the columns of the Linears after it.

No such layer matches the original alone. It is excused only if it matches once the factors are moved back,
and if what one tensor lost, another gained.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from weighbridge.execution.runner import Runner
from weighbridge.families import Family
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, to_float
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge
from weighbridge.verifiers.weights.values import as_values, float_tiles, measure

RESCALED = "rescaled with its neighbours, as by AWQ or SmoothQuant, so it cannot be judged alone"

_BLOCK = re.compile(r".*?\.\d+\.")
_SAMPLED_ROWS = 256
# Factors are known only from rounded norms and quantized rows.
_DENSE_ERROR, _UNSCALED_BIAS_ERROR = 2.0**-4, 2.0**-2
_STANDARD_ERRORS = 4
# Mild factors hide in a quantizer's own error. They get the benefit of the doubt if they vary throughout.
_UNDECIDED, _SPREAD = 1.25, 2.0**-8
_SMALLEST_HEAD = 16


class _Change(NamedTuple):
    """What other column factors would do to a Linear's squared error."""

    share: float
    # Beyond what chance explains. Mild factors are neither.
    is_better: bool
    is_worse: bool


@dataclass(slots=True)
class _Linear:
    pair: Pair
    # The first rows of both sides.
    found: Array
    wanted: Array
    # The factors that the checkpoint has and the reference has not.
    columns: Array = field(default_factory=lambda: np.ones(1, np.float32))
    rows: Array = field(default_factory=lambda: np.ones(1, np.float32))
    norm: str | None = None
    # Whether only its siblings have that norm's factors.
    was_left_out: bool = False

    def fitted(self, columns: Array) -> Array:
        """The reference under these column factors and the best row factors."""
        scaled = self.wanted * columns
        return np.asarray(scaled * _row_factors(self.found, scaled)[:, None])

    def change_with(self, columns: Array) -> _Change:
        old, new = self.fitted(self.columns), self.fitted(columns)
        before, after, distance = (
            np.square(gaps).sum(dtype=np.float64) for gaps in (self.found - old, self.found - new, new - old)
        )
        doubt = _STANDARD_ERRORS * 2 * np.sqrt(distance * after / self.found.size)
        return _Change(float(after / before), before - after > doubt, after - before > doubt)


def rejudge_rescaled(
    family: Family, pairs: list[Pair], verdicts: dict[str, Verdict], runner: Runner
) -> dict[str, Verdict]:
    """The verdicts that a rescaling changes. `pairs` also holds the neighbours of those that were judged."""
    blocks: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        floats = all(as_values(side).dtype in DENSE_FLOATS for side in (pair.found, pair.wanted))
        if floats and (block := _BLOCK.match(pair.name)) and pair.found.shape == pair.wanted.shape:
            blocks[block[0]].append(pair)
    failed = {name for name, verdict in verdicts.items() if verdict.fidelity is None}
    suspects = [members for members in blocks.values() if any(pair.name in failed for pair in members)]
    return {
        name: verdict
        for results in runner.map(partial(_explain_block, family), suspects)
        for name, verdict in results.items()
        if name in verdicts and (name in failed) != (verdict.fidelity is None)
    }


def _explain_block(family: Family, pairs: list[Pair]) -> dict[str, Verdict]:
    by_name = {pair.name: pair for pair in pairs}
    parents: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if len(pair.found.shape) == 2 and pair.size:
            parents[pair.name.rpartition(".")[0]].append(pair)
    results: dict[str, Verdict] = {}

    def undo(name: str, rows: Array, columns: Array | None = None) -> None:
        pair = by_name.get(name)
        if pair and rows.size in (1, pair.found.shape[0]) and (verdict := _judge_with(pair, rows, columns)):
            results[name] = verdict

    try:
        with np.errstate(all="ignore"):
            ratios = list(_norm_ratios(pairs))
            for members in parents.values():
                for linear in _fit(family, members, ratios):
                    if linear.was_left_out:
                        results[linear.pair.name] = _left_out(linear.pair.name)
                    elif linear.rows.size > 1 or linear.columns.size > 1:
                        undo(linear.pair.name, linear.rows, linear.columns)
                        undo(f"{linear.pair.name}.bias", linear.rows)
                    # The fit ignores a factor common to all columns, and only the verdict shows one.
                    is_undone = linear.pair.name in results and not linear.was_left_out
                    if linear.norm and is_undone and linear.norm not in results:
                        results[linear.norm] = _excused(linear.norm)
                        undo(f"{linear.norm.removesuffix('.weight')}.bias", 1 / linear.columns)
    except CheckpointError:  # reported with its layer
        return {}
    return results


def _norm_ratios(pairs: list[Pair]) -> Iterator[tuple[str, Array]]:
    """The factors by which each changed norm shrank."""
    for pair in pairs:
        if len(pair.found.shape) == 1 and pair.name.endswith(".weight") and not judge(pair).fidelity:
            found, wanted = (as_values(side).read_floats() for side in (pair.found, pair.wanted))
            for offset in (0, 1):  # Gemma's norms multiply by one plus their weight
                ratio = np.where(found == wanted, 1, (wanted + offset) / (found + offset))
                if np.isfinite(ratio).all():
                    yield pair.name, ratio


def _fit(family: Family, members: list[Pair], ratios: list[tuple[str, Array]]) -> list[_Linear]:
    """The factors of the Linears of one attention or MLP."""
    linears = {pair.name: _Linear(pair, _opening(pair.found), _opening(pair.wanted)) for pair in members}
    for names in family.fused_sets(linears):
        _fit_norm([linears[name] for name in names], ratios)
    row_factors = {}
    for name, linear in linears.items():
        tiles = float_tiles(as_values(linear.pair.found), as_values(linear.pair.wanted))
        row_factors[name] = np.concatenate(
            [_row_factors(ours, theirs * linear.columns) for ours, theirs in tiles]
        )
    for name, consumer in linears.items():
        # Linears that share their input read a norm, never another Linear.
        if family.fused_name(name) is None:
            _fit_handover(
                consumer, [(linears[other], row_factors[other]) for other in linears if other != name]
            )
    return list(linears.values())


def _fit_norm(siblings: list[_Linear], ratios: list[tuple[str, Array]]) -> None:
    """What reads the same input has the same factors, or the model is broken."""
    best, chosen = _UNDECIDED, None
    for norm, ratio in ratios:
        if all(each.found.shape[1] == ratio.size for each in siblings):
            changes = [linear.change_with(ratio) for linear in siblings]
            varies = np.abs(ratio / np.median(ratio) - 1).mean() > _SPREAD
            is_possible = varies and not any(change.is_worse for change in changes)
            for change in changes:
                if change.share < best and (change.is_better or is_possible):
                    best, chosen = change.share, (norm, ratio)
    if chosen:
        for linear in siblings:
            linear.was_left_out = linear.change_with(chosen[1]).is_worse
            linear.norm, linear.columns = chosen


def _fit_handover(consumer: _Linear, producers: list[tuple[_Linear, Array]]) -> None:
    best, chosen = 1.0, None
    for producer, fitted in producers:
        for rows, columns in _handovers(fitted, consumer.found.shape[1]):
            share, is_better, _ = consumer.change_with(columns)
            if is_better and share < best:
                best, chosen = share, (producer, rows, columns)
    if chosen:
        producer, rows, columns = chosen
        # Clipping shrinks both layers, and the fitted rows lay all of that on the second.
        scaled = consumer.wanted * columns
        shrinkage = np.sqrt(np.vdot(consumer.found, scaled) / np.vdot(scaled, scaled))
        producer.rows = np.where(rows == 1, rows, rows / shrinkage)
        consumer.norm, consumer.columns = None, columns * shrinkage


def _handovers(rows: Array, width: int) -> Iterator[tuple[Array, Array]]:
    """Each way in which the row factors of one Linear can cancel against `width` columns of the next."""
    if width <= len(rows):
        # The values come last in a fused QKV, as does `up` in a fused gate and up.
        yield np.where(np.arange(len(rows)) < len(rows) - width, np.float32(1), rows), 1 / rows[-width:]
    elif width % len(rows) == 0:
        # Several query heads read each head of values.
        for size in range(_SMALLEST_HEAD, len(rows) + 1):
            if len(rows) % size == 0:
                yield rows, np.repeat(1 / rows.reshape(-1, size), width // len(rows), axis=0).reshape(-1)


def _opening(side: Weight | Tensor) -> Array:
    values = as_values(side)
    return to_float(values.read_rows(0, min(values.row_count, _SAMPLED_ROWS)), values.dtype)


def _row_factors(found: Array, wanted: Array) -> Array:
    sizes = np.einsum("ij,ij->i", wanted, wanted)
    return np.where(sizes > 0, np.einsum("ij,ij->i", found, wanted) / sizes, np.float32(1))


def _judge_with(pair: Pair, rows: Array, columns: Array | None) -> Verdict | None:
    """The verdict once the reference is rescaled likewise. None leaves the first verdict standing."""
    wanted = as_values(pair.wanted)
    factors = np.broadcast_to(rows, wanted.shape[:1])
    scaled = Computed("F32", wanted.shape, partial(_read_scaled, wanted, factors, columns))
    if isinstance(pair.found, Weight):
        return _excused(pair.name) if judge(replace(pair, wanted=scaled, allow_lossy=True)).fidelity else None
    error = measure(pair.found, scaled).relative_error
    if columns is None and error > _UNSCALED_BIAS_ERROR:
        return _left_out(pair.name)
    return _excused(pair.name) if error <= _DENSE_ERROR else None


def _read_scaled(source: Tensor, rows: Array, columns: Array | None, start: int, stop: int) -> Array:
    values = to_float(source.read_rows(start, stop), source.dtype)
    return np.asarray(values * (rows[start:stop] if columns is None else rows[start:stop, None] * columns))


def _excused(name: str) -> Verdict:
    fix = "Use --checks model for this checkpoint."
    finding = Finding("weights-rescaled", "warning", RESCALED, tensor=name, fix=fix)
    return Verdict(Fidelity.LOSSY, findings=(finding,), note=RESCALED)


def _left_out(name: str) -> Verdict:
    message = "its neighbours were rescaled, as by AWQ or SmoothQuant, and it was not"
    fix = "Quantize the model again, and rescale every layer that reads the norm, and each bias."
    return Verdict(None, findings=(Finding("rescaling-incomplete", "error", message, tensor=name, fix=fix),))
