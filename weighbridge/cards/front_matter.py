"""The YAML block at the top of a model card, edited so that all else stays as its author wrote it."""

import re
from dataclasses import dataclass

import yaml

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import WeighbridgeError

_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
_SET_ASIDE = "# Of the model that this one was made from:\n"

# Aliases of aliases make a small text stand for a huge document.
_MOST_ALIASES = 20


class _AsWritten(str):
    """A scalar like `no` or `1.10`, which PyYAML would read and write back as `false` or `1.1`."""

    tag: str


class _Loader(yaml.SafeLoader):
    def as_written(self, node: yaml.ScalarNode) -> _AsWritten:
        text = _AsWritten(self.construct_scalar(node))
        text.tag = node.tag
        return text


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return isinstance(data, str | None)


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.as_written)
_Dumper.add_representer(_AsWritten, lambda dumper, text: dumper.represent_scalar(text.tag, str(text)))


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
            metadata = _loaded(block[1] or "")
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise WeighbridgeError(
                f"{file}: the metadata at the top cannot be read as YAML: {cause}"
            ) from error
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
    """A comment at the start of a line stays."""
    root, lines = yaml.compose(front, _Loader), front.splitlines(keepends=True)
    starts = {key.start_mark.line: str(key.value) for key, _ in root.value} if root else {}
    kept, key = [], None
    for number, line in enumerate(lines):
        key = starts.get(number, key)
        if key not in keys or line.startswith("#"):
            kept.append(line)
    return "".join(kept)


def _means(front: str, wanted: Json) -> bool:
    try:
        return _loaded(front) == wanted
    except (yaml.YAMLError, RecursionError):
        return False


def _loaded(front: str) -> object:
    if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(front, _Loader)) > _MOST_ALIASES:
        raise yaml.YAMLError(f"it has more than {_MOST_ALIASES} aliases")
    return yaml.load(front, _Loader) or {}


def _dumped(metadata: Json) -> str:
    return yaml.dump(metadata, Dumper=_Dumper, sort_keys=False, allow_unicode=True) if metadata else ""
