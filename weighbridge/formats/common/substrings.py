"""Skip lists whose entries match anywhere in a module's name."""

from collections.abc import Iterable


class Substrings:
    """A list may name every expert of a model, so a match must not cost as much as the list is long."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = frozenset(entries)
        self._lengths = {len(entry) for entry in self._entries}

    def match(self, name: str) -> bool:
        if len(self._entries) <= len(self._lengths) * len(name):
            return any(entry in name for entry in self._entries)
        parts = (name[at : at + length] for length in self._lengths for at in range(len(name) - length + 1))
        return not self._entries.isdisjoint(parts)
