"""AWQ and SmoothQuant move factors between a norm and the Linears after it: no layer then matches alone."""

import re
from collections import defaultdict

from weighbridge.execution.runner import Runner
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.weights.lossy import cancels_norm, explained_error, undo_rescaling
from weighbridge.verifiers.weights.pairs import Pair, Verdict, as_values
from weighbridge.verifiers.weights.values import measure

_BLOCK = re.compile(r".*?\.\d+\.")


def find_rescaled(pairs: list[Pair], verdicts: dict[str, Verdict], runner: Runner) -> set[str]:
    """The names of the failed pairs that such a rescaling accounts for."""
    blocks: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if (block := _BLOCK.match(pair.name)) and pair.found.shape == pair.wanted.shape:
            blocks[block[0]].append(pair)
    failed = {name for name, verdict in verdicts.items() if verdict.fidelity is None}
    suspects = [
        (members, {pair.name for pair in members} & failed)
        for members in blocks.values()
        if any(_is_norm(pair) and pair.name in failed for pair in members)
    ]
    return set().union(*runner.map(_explain_block, suspects))


def _is_norm(pair: Pair) -> bool:
    return len(pair.found.shape) == 1 and pair.name.endswith(".weight")


def _explain_block(task: tuple[list[Pair], set[str]]) -> set[str]:
    pairs, failed = task
    norms = {
        pair.name: (as_values(pair.found).read_floats(), as_values(pair.wanted).read_floats())
        for pair in pairs
        if _is_norm(pair) and pair.name in failed
    }
    cancelled: set[str] = set()
    fitting: set[str] = set()
    for pair in (pair for pair in pairs if len(pair.found.shape) == 2):
        ours, fitted, columns = undo_rescaling(as_values(pair.found), as_values(pair.wanted))
        if _explains(pair.found.scheme if isinstance(pair.found, Weight) else None, ours, fitted):
            fitting.add(pair.name)
            cancelled.update(name for name, values in norms.items() if cancels_norm(columns, *values))
    if not cancelled:
        return set()
    biases = {f"{name.removesuffix('.weight')}.bias" for name in cancelled | fitting}
    return (cancelled | fitting | biases) & failed


def _explains(scheme: Scheme | None, found: Tensor, fitted: Tensor) -> bool:
    difference = measure(found, fitted)
    return difference.relative_error <= explained_error(scheme, fitted, difference.squared_size)
