"""AWQ and SmoothQuant move factors from a norm or a Linear's rows into the columns of the Linears after it.

No such layer matches the original alone. It is excused only if it matches once the factors are moved back,
and if what one tensor lost, all that read it gained.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from weighbridge.execution.runner import Runner
from weighbridge.families import Family, Role, family_of
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, to_float
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.name_order import block_of
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge, judge_new_codes
from weighbridge.verifiers.weights.values import as_values, float_tiles, measure

RESCALED = "rescaled with its neighbours, as by AWQ or SmoothQuant, and judged with the factors undone"

_SAMPLED_ROWS = 256
# Factors are known only from rounded norms and quantized rows, and what they scaled was rounded too.
_ROUNDING, _MOST_DOUBT, _UNSCALED_BIAS_ERROR = 2.0**-8, 2.0**-3, 2.0**-2
_STANDARD_ERRORS = 4
# Mild factors hide in a quantizer's own error. They get the benefit of the doubt if they vary throughout.
_UNDECIDED, _SPREAD = 1.25, 2.0**-8
_SMALLEST_HEAD = 16
_LOSSY = Verdict(Fidelity.LOSSY)


class _Change(NamedTuple):
    """What other column factors would do to a Linear's squared error."""

    share: float
    # Beyond what chance explains. Mild factors are neither.
    is_better: bool
    is_worse: bool


class _Norm(NamedTuple):
    """The factors by which a changed norm shrank, and the share by which its rounding may have moved them."""

    name: str
    ratio: Array
    doubt: float
    # False if the factors take the norm's weight otherwise than the model does.
    is_sound: bool


class _Model(NamedTuple):
    family: Family
    config: str

    def readers(self, source: str) -> set[str] | None:
        """What a factor in this module's output reaches. None: not known."""
        if not self.family.model_type:
            return None
        # Importing transformers takes seconds, so only a model in which factors were found pays for it.
        from weighbridge.verifiers.weights.dataflow import readers_in

        return readers_in(self.config).get(self.key(source))

    def key(self, name: str) -> str:
        """transformers holds all experts of a layer in one module."""
        key = self.family.key(f"{name.removesuffix('.weight')}.weight")
        return self.family.expert_bank(key) or key

    def feeds(self, source: str, reader: str) -> bool:
        readers = None if self.family.expert_bank(source) else self.readers(source)
        return readers is None or self.key(reader) in readers


@dataclass(slots=True)
class _Linear:
    pair: Pair
    # The first rows of both sides.
    found: Array
    wanted: Array
    # The factors that the checkpoint has and the reference has not.
    columns: Array = field(default_factory=lambda: np.ones(1, np.float32))
    rows: Array = field(default_factory=lambda: np.ones(1, np.float32))
    norm: _Norm | None = None
    row_doubt: float = 0.0
    column_doubt: float = 0.0
    # Whether only its siblings have that norm's factors.
    was_left_out: bool = False

    def fitted(self, columns: Array) -> Array:
        """The reference under these column factors and the best row factors."""
        scaled = self.wanted * columns
        return np.asarray(scaled * _row_factors(self.found, scaled)[:, None])

    def doubt_of_rows(self) -> float:
        """How far a fitted row factor may be off: by chance, and since some rows are clipped more."""
        fitted = self.fitted(self.columns)
        error = np.sqrt(
            np.nanmean(np.square(self.found - fitted).sum(axis=1) / np.square(fitted).sum(axis=1))
        )
        return float(_STANDARD_ERRORS * error / np.sqrt(fitted.shape[1]) + error**2)

    def change_with(self, columns: Array) -> _Change:
        old, new = self.fitted(self.columns), self.fitted(columns)
        before, after, distance = (
            np.square(gaps).sum(dtype=np.float64) for gaps in (self.found - old, self.found - new, new - old)
        )
        doubt = _STANDARD_ERRORS * 2 * np.sqrt(distance * after / self.found.size)
        return _Change(float(after / before), before - after > doubt, after - before > doubt)


def rejudge_rescaled(config: Json, pairs: list[Pair], failed: set[str], runner: Runner) -> dict[str, Verdict]:
    """The verdicts that a rescaling changes. `pairs` also holds the neighbours of those that were judged."""
    blocks: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        floats = all(as_values(side).dtype in DENSE_FLOATS for side in (pair.found, pair.wanted))
        if floats and (block := block_of(pair.name)) and pair.found.shape == pair.wanted.shape:
            blocks[block].append(pair)
    suspects = [members for members in blocks.values() if any(pair.name in failed for pair in members)]
    explained = runner.map(partial(_explain_block, config), suspects)
    return {name: verdict for verdicts in explained for name, verdict in verdicts.items()}


def _explain_block(config: Json, pairs: list[Pair]) -> dict[str, Verdict]:
    family = family_of(config)
    model = _Model(family, json.dumps(config))
    by_name = {pair.name: pair for pair in pairs}
    parents: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if len(pair.found.shape) == 2 and pair.size:
            parents[pair.name.rpartition(".")[0]].append(pair)
    results: dict[str, Verdict] = {}
    readers: dict[str, _Norm] = {}

    def undo(name: str, doubt: float, rows: Array, columns: Array | None = None) -> None:
        pair = by_name.get(name)
        fits = pair and rows.size in (1, pair.found.shape[0])
        if pair and fits and (verdict := _judge_with(replace(pair, doubt=doubt + _ROUNDING), rows, columns)):
            results[name] = verdict

    try:
        with np.errstate(all="ignore"):
            norms = list(_changed_norms(family, pairs))
            linears = [each for members in parents.values() for each in _fit(model, members, norms)]
            for linear in linears:
                name, norm = linear.pair.name, linear.norm
                if linear.was_left_out:
                    results[name] = _left_out(name)
                elif linear.rows.size > 1 or linear.columns.size > 1:
                    undo(name, linear.row_doubt + linear.column_doubt, linear.rows, linear.columns)
                    if linear.rows.size > 1:
                        undo(f"{name}.bias", linear.row_doubt, linear.rows)
                # The fit ignores a factor common to all columns, and only the verdict shows one.
                if norm and name in results and results[name].fidelity:
                    readers[name] = norm
            for norm in {norm.name: norm for norm in readers.values()}.values():
                results[norm.name] = _excused(norm.name) if norm.is_sound else _wrong_convention(family, norm)
                undo(f"{norm.name.removesuffix('.weight')}.bias", norm.doubt, 1 / norm.ratio)
                results |= _other_readers(model, norm, linears)
    except CheckpointError:  # reported with its layer
        return {}
    return results | {name: _left_out(name) for name in _forgotten(family, by_name, readers, results)}


def _changed_norms(family: Family, pairs: list[Pair]) -> Iterator[_Norm]:
    for pair in pairs:
        if len(pair.found.shape) == 1 and pair.name.endswith(".weight") and not judge(pair).fidelity:
            found, wanted = (as_values(side).read_floats() for side in (pair.found, pair.wanted))
            own = family.norm_offset(pair.name)
            # Gemma's norms multiply by one plus their weight. The model's own convention wins a tie.
            for offset in (1, 0) if own else (0, 1):
                ratio = np.where(found == wanted, 1, (wanted + offset) / (found + offset))
                doubt = min(_ROUNDING * np.fmax.reduce(np.abs(found / (found + offset))), _MOST_DOUBT)
                if np.isfinite(ratio).all():
                    yield _Norm(pair.name, ratio, float(doubt), own in (None, offset))


def _other_readers(model: _Model, norm: _Norm, linears: list[_Linear]) -> dict[str, Verdict]:
    """A norm may feed attention and MLP at once, or the residual stream, as BERT's does."""
    served = {model.key(each.pair.name) for each in linears if each.norm is norm}
    others = (model.readers(norm.name) or set()) - served
    unscaled = [each.pair.name for each in linears if model.key(each.pair.name) in others]
    verdicts = {name: _left_out(name) for name in unscaled}
    if rest := others - set(map(model.key, unscaled)):
        message = "the norm was rescaled, and its output also goes where no layer has taken its factors"
        fix = "Quantize the model again, with mappings that fit this architecture."
        finding = Finding("rescaling-incomplete", "error", message, None, norm.name, None, min(rest), fix)
        verdicts[norm.name] = Verdict(None, findings=(finding,))
    return verdicts


def _forgotten(
    family: Family, pairs: dict[str, Pair], readers: dict[str, _Norm], results: dict[str, Verdict]
) -> Iterator[str]:
    """The norm of a mixture of experts feeds its router and every expert, so all need its factors."""
    mixtures = {
        (bank.rpartition(".")[0], name.rpartition(".")[2], norm.ratio.size)
        for name, norm in readers.items()
        if (bank := family.expert_bank(name))
    }
    for mixture, leaf, width in mixtures:
        # Directly in a block, a router has a norm of its own.
        is_part = f"{mixture}." != block_of(f"{mixture}.")
        for name, pair in pairs.items():
            reads = name.endswith(f".{leaf}") or family.role(name) is Role.ROUTER
            is_inside = is_part and name.startswith(f"{mixture}.") and pair.found.shape[1:] == (width,)
            if is_inside and reads and name not in results:
                yield name


def _fit(model: _Model, members: list[Pair], norms: list[_Norm]) -> list[_Linear]:
    """The factors of the Linears of one attention or MLP."""
    family = model.family
    linears = {pair.name: _Linear(pair, _opening(pair.found), _opening(pair.wanted)) for pair in members}
    for names in family.fused_sets(linears):
        _fit_norm(model, [linears[name] for name in names], norms)
    row_factors = {}
    for name, linear in linears.items():
        tiles = float_tiles(as_values(linear.pair.found), as_values(linear.pair.wanted))
        row_factors[name] = np.concatenate(
            [_row_factors(ours, theirs * linear.columns) for ours, theirs in tiles]
        )
    for name, consumer in linears.items():
        # Linears that share their input read a norm, never another Linear.
        if family.fused_name(name) is None:
            others = [other for other in linears if other != name and _hands_over(family, other)]
            _fit_handover(model, consumer, [(linears[other], row_factors[other]) for other in others])
    return list(linears.values())


def _hands_over(family: Family, name: str) -> bool:
    """The values and `up` come last in their sets. Factors in keys, queries or a gate would not cancel."""
    fused = family.fused_name(name)
    return fused is None or family.fused_parts(fused)[-1] == name


def _fit_norm(model: _Model, siblings: list[_Linear], norms: list[_Norm]) -> None:
    """What reads the same input has the same factors, or the model is broken."""
    best, chosen = _UNDECIDED, None
    for norm in norms:
        if all(each.found.shape[1] == norm.ratio.size for each in siblings):
            changes = [linear.change_with(norm.ratio) for linear in siblings]
            varies = np.abs(norm.ratio / np.median(norm.ratio) - 1).mean() > _SPREAD
            is_possible = norm.is_sound and varies and not any(change.is_worse for change in changes)
            for change in changes:
                share = change.share * (1 if norm.is_sound else _UNDECIDED)
                is_likely = share < best and (change.is_better or is_possible)
                if is_likely and model.feeds(norm.name, siblings[0].pair.name):
                    best, chosen = share, norm
    if chosen:
        for linear in siblings:
            linear.was_left_out = linear.change_with(chosen.ratio).is_worse
            linear.norm, linear.columns, linear.column_doubt = chosen, chosen.ratio, chosen.doubt


def _fit_handover(model: _Model, consumer: _Linear, producers: list[tuple[_Linear, Array]]) -> None:
    best, chosen = 1.0, None
    for producer, fitted in producers:
        for rows, columns in _handovers(fitted, consumer.found.shape[1]):
            share, is_better, _ = consumer.change_with(columns)
            if is_better and share < best and model.feeds(producer.pair.name, consumer.pair.name):
                best, chosen = share, (producer, rows, columns)
    if chosen:
        producer, rows, columns = chosen
        # Clipping shrinks both layers, and the fitted rows lay all of that on the second.
        scaled = consumer.wanted * columns
        shrinkage = np.sqrt(np.vdot(consumer.found, scaled) / np.vdot(scaled, scaled))
        producer.rows = np.where(rows == 1, rows, rows / shrinkage)
        consumer.norm, consumer.columns = None, columns * shrinkage
        producer.row_doubt = consumer.column_doubt = producer.doubt_of_rows()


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
        verdict = judge_new_codes(pair, pair.found, scaled)
        return _excused(pair.name, verdict) if verdict.fidelity else verdict
    difference = measure(pair.found, scaled)
    if columns is None and difference.relative_error > max(_UNSCALED_BIAS_ERROR, pair.doubt):
        return _left_out(pair.name)
    is_close = difference.relative_error <= pair.doubt and difference.max_error <= 2 * pair.doubt
    return _excused(pair.name) if is_close else None


def _read_scaled(source: Tensor, rows: Array, columns: Array | None, start: int, stop: int) -> Array:
    values = to_float(source.read_rows(start, stop), source.dtype)
    return np.asarray(values * (rows[start:stop] if columns is None else rows[start:stop, None] * columns))


def _excused(name: str, verdict: Verdict = _LOSSY) -> Verdict:
    fix = "To see what the rescaling does to the outputs, add --checks model."
    finding = Finding("weights-rescaled", "warning", RESCALED, tensor=name, fix=fix)
    return replace(verdict, findings=(*verdict.findings, finding), note=RESCALED)


def _wrong_convention(family: Family, norm: _Norm) -> Verdict:
    message = "the norm was rescaled as if the model used its weight in another way"
    ways = "factors taken out of the weight", "factors taken out of one plus the weight"
    expected, found = reversed(ways) if family.norm_offset(norm.name) else ways
    fix = "Quantize the model again, with a release of the quantizer that knows this model's norms."
    finding = Finding("norm-rescaled-wrongly", "error", message, None, norm.name, expected, found, fix)
    return Verdict(None, findings=(finding,))


def _left_out(name: str) -> Verdict:
    message = "its neighbours were rescaled, as by AWQ or SmoothQuant, and it was not"
    fix = "Quantize the model again, and rescale every layer that reads the norm, and each bias."
    return Verdict(None, findings=(Finding("rescaling-incomplete", "error", message, tensor=name, fix=fix),))
