"""The YAML block at the top of a model card, edited so that all else stays as its author wrote it."""

import re
from dataclasses import dataclass

import yaml

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import WeighbridgeError

_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
_SET_ASIDE = "# Of the model that this one was made from:\n"


@dataclass(frozen=True)
class Card:
    front: str
    metadata: Json
    body: str

    @staticmethod
    def parse(text: str, file: object) -> "Card":
        if not (block := _BLOCK.match(text)):
            return Card("", {}, text)
        try:
            metadata = yaml.safe_load(block[1] or "") or {}
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise WeighbridgeError(f"{file}: the metadata at the top is not valid YAML: {cause}") from error
        if not isinstance(metadata, dict):
            raise WeighbridgeError(f"{file}: the metadata at the top must be keys with values")
        return Card(block[1] or "", metadata, text[block.end() :])

    def changed(self, changes: Json, set_aside: Json) -> "Card":
        """A change to None removes the key. What is `set_aside` stays as a comment."""
        changes = {key: value for key, value in changes.items() if value != self.metadata.get(key)}
        added = {key: value for key, value in changes.items() if value is not None}
        wanted = {key: value for key, value in self.metadata.items() if key not in changes} | added
        front = _without(self.front, set(changes)) + _dumped(added)
        if not _means(front, wanted):  # as with anchors, or all keys in one pair of braces
            front = _dumped(wanted)
        if set_aside:
            front += _SET_ASIDE + "".join(f"# {line}\n" for line in _dumped(set_aside).splitlines())
        return Card(front, wanted, self.body)

    def __str__(self) -> str:
        return f"---\n{self.front}---\n{self.body}" if self.front else self.body


def _without(front: str, keys: set[str]) -> str:
    root, lines = yaml.compose(front, yaml.SafeLoader), front.splitlines(keepends=True)
    entries = [(key.value, key.start_mark.line) for key, _ in root.value] if root else []
    ends = [*(line for _, line in entries[1:]), len(lines)]
    gone = {
        n
        for (key, start), end in zip(entries, ends, strict=False)
        if key in list(keys)
        for n in range(start, end)
    }
    return "".join(line for n, line in enumerate(lines) if n not in gone or line.startswith("#"))


def _means(front: str, wanted: Json) -> bool:
    try:
        return bool((yaml.safe_load(front) or {}) == wanted)
    except (yaml.YAMLError, RecursionError):
        return False


def _dumped(metadata: Json) -> str:
    return yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True) if metadata else ""
