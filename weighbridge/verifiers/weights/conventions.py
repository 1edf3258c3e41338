"""Naming the failures that come from a runtime's conventions, applied once too often or not at all."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weighbridge.families import Family, Role
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, to_float
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.rotary_rows import reorder_heads
from weighbridge.verifiers.weights.pairs import CONVERT_AGAIN, Pair, Verdict
from weighbridge.verifiers.weights.values import as_values

# A mistake is named if undoing it leaves no more than this share of the squared error.
_LEFT_OVER = 0.25
# Of a norm's error, all but rounding must go.
_LEFT_OF_A_NORM = 0.01


def name_conventions(
    family: Family, config: Json, pairs: dict[str, Pair], verdicts: dict[str, Verdict]
) -> Iterator[tuple[str, Verdict]]:
    """Failed verdicts, each with one more finding that gives the cause."""
    for name, verdict in verdicts.items():
        pair = pairs.get(name)
        if verdict.fidelity or pair is None or pair.found.shape != pair.wanted.shape or not pair.found.size:
            continue
        if not all(as_values(side).dtype in DENSE_FLOATS for side in (pair.found, pair.wanted)):
            continue
        try:
            with np.errstate(all="ignore"):
                finding = _shifted_norm(family, pair) or _misordered_rows(family, text_config(config), pair)
        except CheckpointError:  # reported with its layer
            continue
        if finding:
            yield name, replace(verdict, findings=(finding, *verdict.findings))


def _shifted_norm(family: Family, pair: Pair) -> Finding | None:
    if family.norm_offset(pair.name) is None or len(pair.found.shape) != 1 or pair.name.endswith(".bias"):
        return None
    error = np.subtract(*_first_rows(pair, pair.found.shape[0]))
    for shift, cause in ((1, "added once too often"), (-1, "not added, or taken off twice")):
        if np.square(error - shift).sum() < _LEFT_OF_A_NORM * np.square(error).sum():
            message = f"the norm is shifted: the 1 that some formats store in a norm's weight was {cause}"
            found = f"the reference's values {'plus' if shift > 0 else 'minus'} 1"
            return Finding("norm-shifted", "error", message, None, pair.name, None, found, CONVERT_AGAIN)
    return None


def _misordered_rows(family: Family, config: Json, pair: Pair) -> Finding | None:
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    head_rows = config.get("head_dim") or (type(heads) is type(hidden) is int and heads and hidden // heads)
    if type(head_rows) is not int or head_rows < 4 or head_rows % 2 or len(pair.found.shape) not in (1, 2):
        return None
    if pair.found.shape[0] % head_rows or family.role(pair.name.removesuffix(".bias")) is not Role.ATTENTION:
        return None
    found, wanted = _first_rows(pair, head_rows)
    before = np.square(found - wanted).sum()
    for to_pairs, cause in ((True, "was left out"), (False, "was applied once too often")):
        if np.square(reorder_heads(found, head_rows, to_pairs) - wanted).sum() < _LEFT_OVER * before:
            message = f"each head's rows are in the wrong order for RoPE: the Q/K permutation {cause}"
            return Finding("rotary-rows-misordered", "error", message, tensor=pair.name, fix=CONVERT_AGAIN)
    return None


def _first_rows(pair: Pair, count: int) -> list[Array]:
    sides = map(as_values, (pair.found, pair.wanted))
    return [to_float(side.read_rows(0, count), side.dtype, np.float64) for side in sides]
