"""A check's errors as a grid of layers by projections. The experts of a layer share a cell."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from weighbridge.reports.model import Check, Layer
from weighbridge.reports.wording import figure_text, layer_error, worst_first

SHADES = 6
_MOST_STACKS, _MOST_COLUMNS, _MOST_ROWS = 4, 24, 400
_IN_LAYER = re.compile(r"(.*?)\.(\d{1,9})\.(.+)", re.ASCII | re.DOTALL)
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True, slots=True)
class Cell:
    """The worst of `count` modules. `shade` is failed, skipped, zero, or shade0 and so on."""

    module: str
    text: str
    shade: str
    count: int


@dataclass(frozen=True, slots=True)
class HeatMap:
    stack: str
    columns: list[str]
    rows: list[tuple[int, list[Cell | None]]]
    least: float
    most: float


def heat_maps(check: Check) -> list[HeatMap]:
    """One for each stack of layers, largest first. Modules outside a stack are only in the table."""
    stacks: dict[str, dict[tuple[int, str], list[Layer]]] = defaultdict(lambda: defaultdict(list))
    for layer in check.layers:
        if match := _IN_LAYER.fullmatch(layer.module):
            stacks[match[1]][int(match[2]), _INDEX.sub("*", match[3])].append(layer)
    ranked = sorted(stacks, key=lambda stack: -len(stacks[stack]))
    return [_heat_map(stack, stacks[stack]) for stack in ranked[:_MOST_STACKS]]


def _heat_map(stack: str, groups: dict[tuple[int, str], list[Layer]]) -> HeatMap:
    worst = {place: worst_first(layers)[0] for place, layers in groups.items()}
    passed = (layer_error(layer) for layer in worst.values() if layer.status == "passed")
    errors = [error for error in passed if error and 0 < error < math.inf]
    least = min(errors, default=0.0)
    # Errors that are nearly alike should look it.
    most = max([2 * least, *errors])
    columns = sorted(name for name, _ in Counter(name for _, name in groups).most_common(_MOST_COLUMNS))

    def cell(place: tuple[int, str]) -> Cell | None:
        if (layer := worst.get(place)) is None:
            return None
        error = layer_error(layer)
        text = layer.fidelity or layer.status if error is None else figure_text(float(f"{error:.2g}"))
        return Cell(layer.module, text, _shade(layer, least, most), len(groups[place]))

    numbers = sorted({number for number, _ in groups})[:_MOST_ROWS]
    return HeatMap(stack, columns, [(n, [cell((n, name)) for name in columns]) for n in numbers], least, most)


def _shade(layer: Layer, least: float, most: float) -> str:
    error = layer_error(layer)
    if layer.status != "passed":
        return layer.status
    if error is None and layer.fidelity != "exact":
        return "skipped"
    if not error or error < 0:
        return "zero"
    if error == math.inf:
        return "failed"
    position = (math.log(error) - math.log(least)) / (math.log(most) - math.log(least) or 1)
    return f"shade{min(int(position * SHADES), SHADES - 1)}"
