"""The sizes and switches that an entry gives in terms of a config."""

import ast
import operator
import re
from functools import cache
from typing import Any

from weighbridge.families.entries import Entry
from weighbridge.ir.checkpoint import Json

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_parsed = cache(lambda formula: ast.parse(formula, mode="eval").body)


def count(config: Json, *keys: str) -> int:
    """The first of these settings that is a positive whole number, or 0."""
    return next((value for key in keys if type(value := config.get(key)) is int and value > 0), 0)


def whole_numbers(stated: object) -> list[int]:
    """Of a setting that may be one number or a list of them."""
    return [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]


class Sizes:
    def __init__(self, entry: Entry, config: Json) -> None:
        self._defaults = entry.defaults
        self._config = config | {
            key: config[alias] for alias, key in entry.aliases.items() if alias in config
        }

    def setting(self, key: str) -> Any:
        return self._config.get(key, self._defaults.get(key))

    def holds(self, condition: str) -> bool | None:
        """Whether the config calls for a part or a bias. None: it does not settle that."""
        if not condition.startswith(("if ", "unless ")):
            return {"always": True, "never": False}.get(condition)
        terms = [term.split() for term in condition.split(" and ")]
        if not all(isinstance(self.setting(key), bool) for _, key in terms):
            return None
        return all(self.setting(key) == (word == "if") for word, key in terms)

    def is_empty(self, formulas: str) -> bool:
        """Whether a size in this shape is said to be nothing, as `n_shared_experts` may be."""
        products = (axis for axis in formulas.split(", ") if re.fullmatch(r"[\w*]+", axis))
        keys = {key for axis in products for key in axis.split("*")} - self._defaults.keys()
        return any(self._config.get(key, 1) in (0, None) for key in keys if key != "num_key_value_heads")

    def shape(self, formulas: str) -> list[list[int]]:
        """For each axis the lengths that it may have, or none if the config leaves that open."""
        return [self.lengths(axis) for axis in formulas.split(", ")] if formulas else []

    def lengths(self, axis: str) -> list[int]:
        if " else " in axis:
            return next(filter(None, map(self.lengths, axis.split(" else "))), [])
        values = [0] if axis == "?" else [self._value(_parsed(formula)) for formula in axis.split(" or ")]
        return values if min(values) > 0 else []

    def _value(self, node: ast.expr) -> int:
        """0 if a setting is missing."""
        if isinstance(node, ast.BinOp):
            left, right = self._value(node.left), self._value(node.right)
            return int(_OPERATIONS[type(node.op)](left, right)) if left and right else 0
        if isinstance(node, ast.Name):
            default = self._defaults.get(node.id) if self._config.get(node.id) is None else None
            return count(self._config, node.id) if default is None else self._value(_parsed(str(default)))
        return int(ast.literal_eval(node))
