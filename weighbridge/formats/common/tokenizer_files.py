"""A model's tokenizer files, and what can be told from them without loading a tokenizer."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import damaged
from weighbridge.storage import limits
from weighbridge.storage.text import unreadable

FAST, SETTINGS = "tokenizer.json", "tokenizer_config.json"
GENERATION = "generation_config.json"
# The setting that marks a tokenizer as rebuilt from GGUF metadata, and says what the metadata named.
REBUILT = "rebuilt_from_gguf"
_VOCABULARY = re.compile(
    r"(tokenizer|tekken|\w*vocab|encoder)\.json|(\w*vocab|merges|dict)\.txt|bpe\.codes"
    r"|[^/]*\.(model(\.v\d+)?|tiktoken|spm)"
)
_OTHERS = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja")
# transformers chooses the tokenizer's class by these keys of the model's config.
_CLASS_KEYS = ("model_type", "tokenizer_class", "model_name")
# A token of the same name is followed by a number, and a quote inside a token is escaped.
_TRUNCATION = re.compile(rb'"truncation"\s*:\s*\{[^{}]{0,400}?"max_length"\s*:\s*(\d{1,20})')
_PADDING = re.compile(rb'"Fixed"\s*:\s*(\d{1,20})\s*\}\s*[,}]\s*(?:"(?:direction|pad_\w+)"\s*:\s*["n]|\})')


def is_tokenizer_file(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_VOCABULARY, _OTHERS, _TEMPLATE))


class TokenizerFiles:
    """`side_files` maps names to files or to their contents. `config` is the model's."""

    def __init__(self, side_files: Mapping[str, Path | bytes], config: Json) -> None:
        self.files = {name: file for name, file in side_files.items() if is_tokenizer_file(name)}
        self.config = {key: config[key] for key in _CLASS_KEYS if config.get(key)}
        self.vocabularies = sorted(filter(_VOCABULARY.fullmatch, self.files))
        self.without_templates = [name for name in self.files if not _TEMPLATE.fullmatch(name)]
        self._processor = side_files.get("processor_config.json")
        self._generation = side_files.get(GENERATION)

    @property
    def is_at_hand(self) -> bool:
        """An audit of headers lists the Hub's files, and does not fetch them."""
        return all(map(_is_at_hand, self.files.values()))

    @property
    def has_own_code(self) -> bool:
        return bool(self.settings.get("auto_map"))

    @property
    def has_template(self) -> bool:
        return any(map(_TEMPLATE.fullmatch, self.files)) or bool(self.settings.get("chat_template"))

    def read(self, name: str) -> bytes:
        return _contents(self.files[name])

    def document(self, name: str) -> Json:
        """Empty if the file is absent or is no JSON object, which other checks report."""
        return _document(self.files.get(name))

    @cached_property
    def settings(self) -> Json:
        return self.document(SETTINGS)

    @property
    def generation(self) -> Json:
        return _document(self._generation)

    @property
    def rebuilt(self) -> Json:
        """Empty unless the files were made from GGUF metadata."""
        origin = self.settings.get(REBUILT)
        return origin if isinstance(origin, dict) else {}

    def stated_tokens(self) -> dict[str, str]:
        """The special tokens, by names such as `eos_token`."""
        stated = self.document("special_tokens_map.json") | self.settings
        tokens = {
            key: each.get("content") if isinstance(each, dict) else each for key, each in stated.items()
        }
        return {
            key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)
        }

    @cached_property
    def special_tokens(self) -> dict[str, str] | None:
        """Their texts by their ids. None if the files do not tell."""
        listed = self.document(FAST).get("added_tokens")
        by_id = self.settings.get("added_tokens_decoder")
        if isinstance(listed, list):
            by_id = {
                each.get("id"): each
                for each in listed
                if isinstance(each, dict) and type(each.get("id")) is int
            }
        if not isinstance(by_id, dict):
            return None if self.vocabularies else {}
        end = self.stated_tokens().get("eos_token")
        return {
            str(number): str(each.get("content"))
            for number, each in by_id.items()
            if isinstance(each, dict) and (each.get("special") or each.get("content") == end)
        }

    def shares(self, name: str, other: "TokenizerFiles") -> bool:
        """Whether both have this file, the same but for how its JSON is spelled."""
        ours, theirs = self.files.get(name), other.files.get(name)
        if ours is None or theirs is None:
            return False
        if ours == theirs or _contents(ours) == _contents(theirs):
            return True
        documents = [_document(file) for file in (ours, theirs) if name.endswith(".json")]
        return all(documents) and len({json.dumps(each, sort_keys=True) for each in documents}) == 1

    def fixed_lengths(self) -> dict[str, int]:
        """The truncation and padding in `tokenizer.json`. Searching is far quicker than parsing it."""
        data = self.read(FAST) if FAST in self.files else b""
        matches = {"truncation": _TRUNCATION.search(data), "padding": _PADDING.search(data)}
        return {kind: int(match[1]) for kind, match in matches.items() if match}

    def templates(self, for_processor: bool = False) -> dict[str, tuple[str, str]]:
        """By name, the file and the text of each chat template. Files of their own override settings."""
        own = {
            "default" if "/" not in name else Path(name).stem: (
                name,
                self.read(name).decode(errors="replace"),
            )
            for name in self.files
            if name.endswith(".jinja")
        }
        places = [(SETTINGS, self.settings)]
        if for_processor:
            legacy = ("chat_template.json", self.document("chat_template.json"))
            places = [legacy, ("processor_config.json", _document(self._processor)), *places]
        stated = (_named_templates(file, document.get("chat_template")) for file, document in places)
        return own or next(filter(None, stated), {})


def _named_templates(file: str, stated: Any) -> dict[str, tuple[str, str]]:
    if isinstance(stated, list):
        stated = {
            str(entry.get("name")): entry.get("template") for entry in stated if isinstance(entry, dict)
        }
    named = stated if isinstance(stated, dict) else {"default": stated}
    return {name: (file, text) for name, text in named.items() if text and isinstance(text, str)}


def _is_at_hand(file: Path | bytes) -> bool:
    return isinstance(file, bytes) or file.is_file()


def _contents(file: Path | bytes) -> bytes:
    if isinstance(file, bytes):
        return file
    try:
        if file.stat().st_size > limits.JSON_BYTES:
            message = f"the file is larger than the limit of {limits.JSON_BYTES:,} bytes"
            raise damaged("limit-exceeded", message, file=file)
        return file.read_bytes()
    except OSError as error:
        raise unreadable(file, error) from error


def _document(file: Path | bytes | None) -> Json:
    with suppress(ValueError, RecursionError):
        if file and _is_at_hand(file) and isinstance(document := json.loads(_contents(file)), dict):
            return document
    return {}
