"""Config values that remember how a model's constructor used them."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def _arithmetic(sign: str, apply: Callable[[int, int], int], swapped: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        result = Size(apply(int(left), int(right)), _joined(left, sign, right))
        result.origins = [origin for side in (left, right) for origin in getattr(side, "origins", ())]
        return result

    return method


def _test(name: str) -> Any:
    def method(self: "Size", *other: Any) -> Any:
        for origin in self.origins:
            origin.was_tested = True
        return getattr(int, name)(self, *other)

    return method


class Size(int):
    """A whole number with the formula that made it, such as `num_attention_heads*head_dim`."""

    formula: str | None
    # The settings that it was computed from.
    origins: list["Size"]
    # Whether the model chose something by it, or by a number computed from it.
    was_tested = False

    def __new__(cls, value: int, formula: str | None = None) -> "Size":
        size = super().__new__(cls, value)
        size.formula, size.origins = formula, [size]
        return size

    def __deepcopy__(self, memo: Any) -> "Size":
        return self

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __bool__, __eq__, __ne__, __rmod__ = map(_test, ("__bool__", "__eq__", "__ne__", "__rmod__"))
    __lt__, __le__, __gt__, __ge__ = map(_test, ("__lt__", "__le__", "__gt__", "__ge__"))
    __hash__ = int.__hash__


def _joined(left: int, sign: str, right: int) -> str | None:
    # A larger constant is most likely a size whose formula was lost, as in `int(width * 0.5)`.
    texts = [
        side.formula if isinstance(side, Size) else str(int(side)) if 0 <= side <= 4 else None
        for side in (left, right)
    ]
    first, second = texts
    if first is None or second is None:
        return None
    if sign == "*" and "1" in texts:
        return second if first == "1" else first
    if sign in ("*", "//") and any(mark in first for mark in "+-/"):
        first = f"({first})"
    if any(mark in second for mark in {"+": "", "-": "+-", "*": "+-/", "//": "+-*/"}[sign]):
        second = f"({second})"
    return f"{first}{sign}{second}"


class Word(str):
    """A text that collects the texts that it is compared with."""

    rivals: set[str]

    def __new__(cls, text: str) -> "Word":
        word = super().__new__(cls, text)
        word.rivals = set()
        return word

    def __deepcopy__(self, memo: Any) -> "Word":
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            self.rivals.add("".join(other))
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return self.__eq__(other) is not True

    __hash__ = str.__hash__


def traced(key: str | None, value: Any) -> Any:
    if type(value) is list:
        return [traced(None, entry) for entry in value]
    return Size(value, key) if type(value) is int else Word(value) if type(value) is str else value


class Formulas(TorchFunctionMode):
    """Keeps the formulas of every new tensor's axes. It also skips random fills, which are slow."""

    def __init__(self) -> None:
        super().__init__()
        self._axes: dict[torch.UntypedStorage, tuple[Any, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        result = func(*args, **(kwargs or {}))
        if func in _FACTORIES and args and isinstance(args[0], int | tuple | list):
            self._axes[result.untyped_storage()] = args if isinstance(args[0], int) else tuple(args[0])
        return result

    def of(self, tensor: torch.Tensor) -> tuple[str | None, ...]:
        axes = self._axes.get(tensor.untyped_storage(), ())
        if [int(axis) for axis in axes] != list(tensor.shape):
            return (None,) * tensor.ndim
        return tuple(getattr(axis, "formula", None) for axis in axes)


@contextmanager
def keys_read(config_class: type) -> Iterator[set[str]]:
    """Collects the settings that are asked of such a config, also those that it does not have."""
    keys: set[str] = set()
    original = transformers.PreTrainedConfig.__getattribute__

    def spy(config: Any, key: str) -> Any:
        if type(config) is config_class:
            keys.add(config_class.attribute_map.get(key, key))
        return original(config, key)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", spy):
        yield keys
