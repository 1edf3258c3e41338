"""Matching module names against the patterns of a config that we did not write."""

import math
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.storage import limits

_SECONDS_FOR_A_MATCH = 1.0
_MOST_REPEATS = 100_000
_LITERAL = re.compile(r"\^?((?:\w|\\[._-])+)(?:\$|\\Z)")


class Patterns:
    """Regular expressions, tried in order as `re.match` does, with a time limit."""

    def __init__(self, patterns: Iterable[str], file: str) -> None:
        self._file = file
        # Some configs list every module as its own pattern; trying them all for each would be quadratic.
        self._literal: dict[str, int] = {}
        self._general: list[tuple[int, Any]] = []
        for index, pattern in enumerate(patterns):
            if match := _LITERAL.fullmatch(pattern):
                self._literal.setdefault(match[1].replace("\\", ""), index)
            else:
                self._general.append((index, _compile(pattern, file)))

    def first(self, name: str) -> int | None:
        """The index of the first pattern that matches."""
        literal = self._literal.get(name)
        for index, pattern in self._general:
            if literal is not None and index > literal:
                break
            try:
                if pattern.match(name, timeout=_SECONDS_FOR_A_MATCH):
                    return index
            except TimeoutError:
                raise _bad_pattern(pattern.pattern, "takes too long to match", self._file) from None
        return literal

    def match(self, name: str) -> bool:
        return self.first(name) is not None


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
