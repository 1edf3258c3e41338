"""The regular expressions with which a user chooses modules."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from weighbridge.ir.findings import WeighbridgeError

Texts = str | Sequence[str] | None
# As in compressed-tensors' configs and llm-compressor's recipes, where it is matched from the name's start.
_FROM_THE_START = "re:"


@dataclass(frozen=True, slots=True)
class Pattern:
    text: str
    expression: re.Pattern[str]

    @staticmethod
    def parse(text: str | re.Pattern[str], option: str) -> "Pattern":
        if isinstance(text, re.Pattern):
            return Pattern(text.pattern, text)
        if not isinstance(text, str):
            raise WeighbridgeError(f"{option} takes a regular expression or a list of them, not {text!r}")
        try:
            return Pattern(text, re.compile(text.removeprefix(_FROM_THE_START)))
        except (re.error, OverflowError, RecursionError) as error:
            raise WeighbridgeError(f"{option} {text!r} is not a regular expression: {error}") from error

    def search(self, name: str) -> bool:
        find = self.expression.match if self.text.startswith(_FROM_THE_START) else self.expression.search
        return find(name) is not None

    def miss(self, option: str, what: str, names: Iterable[str]) -> WeighbridgeError:
        """The error for a pattern that matches none of these names."""
        message = f"{option} {self.text!r} matches no {what}"
        if any(map(self.expression.search, names)):
            message += f". After {_FROM_THE_START} a pattern must match from a name's start: begin it with .*"
        return WeighbridgeError(message)


class Patterns(tuple[Pattern, ...]):
    """The values of a repeated option, which add up. Empty if the option was not given."""

    @staticmethod
    def parse(given: Texts, option: str) -> "Patterns":
        texts = () if given is None else given if isinstance(given, list | tuple | set) else (given,)
        ordered = sorted(texts, key=str) if isinstance(texts, set) else texts
        return Patterns(dict.fromkeys(Pattern.parse(text, option) for text in ordered))

    @staticmethod
    def parse_choice(given: Texts, option: str) -> "Patterns":
        """For an option that narrows the work, where an empty list must not pass for "everything"."""
        patterns = Patterns.parse(given, option)
        if given is not None and not patterns:
            raise WeighbridgeError(f"{option} is an empty list, which chooses nothing")
        return patterns

    def search(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self)

    @property
    def pattern(self) -> str:
        return "|".join(pattern.text for pattern in self)

    def demand_matches(self, option: str, what: str, names: Sequence[str]) -> None:
        """A mistyped pattern must not hide behind the others."""
        for pattern in self:
            if not any(map(pattern.search, names)):
                raise pattern.miss(option, what, names)
