"""Each layer with new codes against the others: one quantizer leaves the same marks on all of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weighbridge.families import Family
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, to_float
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.name_order import block_of
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.weights.causes import best_match
from weighbridge.verifiers.weights.evidence import FEW_BITS
from weighbridge.verifiers.weights.lossy import Habit, Kind, Objection
from weighbridge.verifiers.weights.pairs import Pair, Verdict, objected
from weighbridge.verifiers.weights.values import as_values

# A calibrated method shows in more than these shares: of all layers, or of one role, shape and scheme.
_OF_ALL, _OF_A_KIND = 0.25, 0.5
_CALIBRATED = (Habit.BARELY, Habit.SCATTERED, Habit.THINLY, Habit.AFTER_A_COLUMN, Habit.EVERYWHERE)
# Unrelated weights of the same size are at 1.41.
_UNRELATED = 0.7
_OPENING_VALUES, _MOST_CANDIDATES = 256, 512


def against_peers(family: Family, pairs: dict[str, Pair], verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    """The verdicts that change once each layer that passed alone is held against the others."""
    straying = {name: verdict.straying for name, verdict in verdicts.items() if verdict.straying}
    schemes = {name: _scheme(pairs[name]) for name in straying}
    sharing = Counter(schemes.values())
    kinds = {name: (family.role(name), pairs[name].found.shape, schemes[name]) for name in straying}
    by_kind: dict[object, Counter[Habit]] = defaultdict(Counter)
    by_block: dict[object, Counter[Habit]] = defaultdict(Counter)
    for name, own in straying.items():
        by_kind[kinds[name]][own.habit] += 1
        by_block[block_of(name)][own.habit] += 1
    everywhere = Counter(own.habit for own in straying.values())
    by_gptq = sum(own.habit is Habit.AFTER_A_COLUMN and own.is_far for own in straying.values())
    calibrated_kinds = {kind for kind, habits in by_kind.items() if _share(habits, *_CALIBRATED) > _OF_A_KIND}

    changed = {}
    for name, own in straying.items():
        if not own.found:
            continue
        itself = Counter([own.habit])
        others, alike, beside = (
            habits - itself for habits in (everywhere, by_kind[kinds[name]], by_block[block_of(name)])
        )
        are_nearest = (
            calibrated_kinds <= {kinds[name]}
            and _share(others, *_CALIBRATED) <= _OF_ALL
            and _share(alike, *_CALIBRATED) <= _OF_A_KIND
        )
        if are_nearest and (sharing[schemes[name]] > 1 or own.habit is Habit.IN_PLACES):
            # A tuner may improve one block alone, and GPTQ may reach one expert alone.
            is_certain = own.habit is Habit.IN_PLACES or not (
                own.habit is Habit.AFTER_A_COLUMN or _share(beside, *_CALIBRATED) > _OF_A_KIND
            )
            objection = Objection(Kind.UNLIKE_PEERS, "the nearest codes, as elsewhere", own.found, is_certain)
        elif own.habit is Habit.EVERYWHERE and by_gptq > (1 - _OF_ALL) * others.total():
            expected = "a column with only the nearest codes, as GPTQ left in the other layers"
            objection = Objection(Kind.UNLIKE_PEERS, expected, own.found)
        elif own.is_far and own.habit is not Habit.EVERYWHERE and _share(others, Habit.EVERYWHERE) > _OF_ALL:
            expected = "codes within a step of the nearest, as tuned rounding left in the other layers"
            is_certain = schemes[name].element.bits > FEW_BITS
            objection = Objection(Kind.UNLIKE_PEERS, expected, own.found, is_certain)
        else:
            continue
        changed[name] = objected(pairs[name], verdicts[name], objection)
    return changed


def _scheme(pair: Pair) -> Scheme:
    assert isinstance(pair.found, Weight)
    return pair.found.scheme


def _share(habits: Counter[Habit], *counted: Habit) -> float:
    return sum(habits[habit] for habit in counted) / max(habits.total(), 1)


def name_swaps(pairs: dict[str, Pair], verdicts: dict[str, Verdict]) -> Iterator[tuple[str, Verdict]]:
    """The failed verdicts of layers that hold another layer's weights, with that layer's name."""
    lost: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, verdict in verdicts.items():
        is_unrelated = verdict.figures.get("relative_error", 0) > _UNRELATED
        if is_unrelated and not verdict.fidelity and isinstance(pairs[name].found, Weight):
            lost[pairs[name].found.shape].append(name)
    for shape, names in lost.items():
        candidates = [
            name
            for name, pair in pairs.items()
            if pair.wanted.shape == shape and as_values(pair.wanted).dtype in DENSE_FLOATS
        ]
        # Both halves of a swap fail, so among thousands of experts those that failed are enough.
        candidates = candidates if len(candidates) <= _MOST_CANDIDATES else names[:_MOST_CANDIDATES]
        try:
            openings = np.array([_opening(pairs[name].wanted) for name in candidates])
            for name in set(names).intersection(candidates):
                other = best_match(_opening(pairs[name].found), openings, candidates.index(name))
                if other is not None:
                    found = f"the weights of {candidates[other]}, as from layers or experts that were swapped"
                    findings = tuple(replace(finding, found=found) for finding in verdicts[name].findings)
                    yield name, replace(verdicts[name], findings=findings, note=found)
        except CheckpointError:  # reported with its layer
            continue


def _opening(side: Weight | Tensor) -> Array:
    values = as_values(side)
    rows = values.read_rows(0, min(values.row_count, _OPENING_VALUES // values.shape[1] + 1))
    return to_float(rows, values.dtype).reshape(-1)[:_OPENING_VALUES].copy()
