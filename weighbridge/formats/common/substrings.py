"""Skip lists whose entries match anywhere in a module's name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

_HEAD_LENGTH = 8


class Substrings:
    """A list may name every expert of a model, so a match must not cost as much as the list is long."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = frozenset(entries)
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for entry in self._entries:
            self._lengths[entry[:_HEAD_LENGTH]].add(len(entry))

    def match(self, name: str) -> bool:
        return any(self.spans(name))

    def spans(self, name: str) -> Iterator[tuple[int, int]]:
        """Where in the name each entry starts and stops."""
        for head, lengths in self._lengths.items():
            start = name.find(head)
            while start >= 0:
                for length in lengths:
                    if start + length <= len(name) and name[start : start + length] in self._entries:
                        yield start, start + length
                start = name.find(head, start + 1)
