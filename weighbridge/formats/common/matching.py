"""Matching module names against the patterns of a config that we did not write."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.storage import limits

_SECONDS_FOR_A_MATCH = 1.0
_MOST_REPEATS = 100_000
_LITERAL = re.compile(r"\^?((?:\w|\\[._-])+)(?:\$|\\Z)")
# A word of a name in the patterns that we write: one word, any number, or one of several numbers.
_WORD = re.compile(r"((?:\w|\\-)+)|\\d\+|\(\?:(\d+(?:\|\d+)*)\)")

# A name's words, with None for each number.
_Outline = tuple[str | None, ...]
# What each number of a name may be. None: anything.
_Numbers = list[frozenset[str] | None]


class Patterns:
    """Regular expressions, tried in order as `re.match` does, with a time limit."""

    def __init__(self, patterns: Iterable[str], file: str) -> None:
        self._file = file
        # Some configs list every module as its own pattern; trying them all for each would be quadratic.
        self._literal: dict[str, int] = {}
        # Others have a pattern for each layer. These are filed by outline and by their first number.
        self._numbered: dict[_Outline, dict[str | None, list[tuple[int, _Numbers]]]] = {}
        self._general: list[tuple[int, Any]] = []
        for index, pattern in enumerate(patterns):
            if match := _LITERAL.fullmatch(pattern):
                self._literal.setdefault(match[1].replace("\\", ""), index)
            elif parsed := _parse_numbered(pattern):
                outline, (first, *others) = parsed
                for number in first or (None,):
                    self._numbered.setdefault(outline, {}).setdefault(number, []).append((index, others))
            else:
                self._general.append((index, _compile(pattern, file)))

    def first(self, name: str) -> int | None:
        """The index of the first pattern that matches."""
        known = self._literal.get(name)
        if self._numbered:
            known = min((*self._numbered_matches(name), *(() if known is None else (known,))), default=None)
        for index, pattern in self._general:
            if known is not None and index > known:
                break
            try:
                if pattern.match(name, timeout=_SECONDS_FOR_A_MATCH):
                    return index
            except TimeoutError:
                raise _bad_pattern(pattern.pattern, "takes too long to match", self._file) from None
        return known

    def match(self, name: str) -> bool:
        return self.first(name) is not None

    def _numbered_matches(self, name: str) -> Iterator[int]:
        words = name.removesuffix("\n").split(".")
        filed = self._numbered.get(tuple([None if word.isdecimal() else word for word in words]))
        if filed:
            first, *others = filter(str.isdecimal, words)
            for index, numbers in (*filed.get(first, ()), *filed.get(None, ())):
                if all(among is None or own in among for own, among in zip(others, numbers, strict=True)):
                    yield index


def _parse_numbered(pattern: str) -> tuple[_Outline, _Numbers] | None:
    """A pattern for whole names that differ only in their numbers."""
    if not pattern.endswith("$") or len(pattern) > limits.PATTERN_CHARACTERS:
        return None
    outline: list[str | None] = []
    numbers: _Numbers = []
    for word in pattern.removeprefix("^").removesuffix("$").split("\\."):
        if not (match := _WORD.fullmatch(word)):
            return None
        if match[1] and not word.isdecimal():
            outline.append(word.replace("\\", ""))
        else:
            outline.append(None)
            choices = match[1] or match[2]
            numbers.append(frozenset(choices.split("|")) if choices else None)
    return (tuple(outline), numbers) if numbers else None


@lru_cache(maxsize=256)
def _compile(pattern: str, file: str) -> Any:
    # The standard library cannot stop a match that backtracks for ever; this package can.
    import regex

    repeats = math.prod(max(int(count), 1) for count in re.findall(r"\{(\d{1,12})", pattern))
    if len(pattern) > limits.PATTERN_CHARACTERS or repeats > _MOST_REPEATS:
        raise _bad_pattern(pattern, "is too large", file)
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
        return regex.compile(pattern)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise _bad_pattern(pattern, f"is not a regular expression ({error})", file) from None


def _bad_pattern(pattern: str, problem: str, file: str) -> CheckpointError:
    return damaged("config-invalid", f"the pattern {pattern[:80]!r} {problem}", file=file, fix="Correct it.")
