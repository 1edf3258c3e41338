"""All that GGUF can say of a tokenizer, and the metadata that says it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
from gguf import Keys, TokenType

from weighbridge.formats.gguf.tokenizer.splitting import ADDING_BOS, FALLBACK, RULES, Splitting
from weighbridge.ir.findings import CheckpointError, damaged

Metadata = Mapping[str, Any]
KEYS = Keys.Tokenizer
BYTE_LEVEL, SENTENCEPIECE, ABSENT = "gpt2", "llama", "none"
SPACE = "\u2581"
# These are found in the raw text, before it is cut into words.
ADDED_TYPES = frozenset((TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
_ROLES = {
    "bos": KEYS.BOS_ID,
    "eos": KEYS.EOS_ID,
    "unk": KEYS.UNK_ID,
    "pad": KEYS.PAD_ID,
    "sep": KEYS.SEP_ID,
    "mask": KEYS.MASK_ID,
}
ROLES = tuple(_ROLES)
_DEFAULT_IDS = {SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2}}
_FURTHER_STOPS = (KEYS.EOT_ID, KEYS.EOM_ID)
# llama.cpp stops at these whatever the file says.
_STOP_NAMES = frozenset(
    ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
) | {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>"}
# In a model of such a name, llama.cpp drops the spaces after added tokens. It needs these four then.
_STRIPPING_NAME = re.compile("phi-?3", re.IGNORECASE)
_UNSTRIPPED = frozenset(("<unk>", "<s>", "<|endoftext|>"))
_STRIPPING_NEEDS = _UNSTRIPPED | {"</s>"}


@dataclass(kw_only=True)
class Vocabulary:
    kind: str
    tokens: list[str]
    types: list[int]
    # Pairs with a space between. A SentencePiece vocabulary may have only scores.
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    # Of a byte-level vocabulary. None if it cannot be described.
    splitting: Splitting | None = None
    special: dict[str, int] = field(default_factory=dict)
    stops: list[int] = field(default_factory=list)
    adds_bos: bool = False
    adds_eos: bool = False
    adds_space: bool = False
    # The added tokens that swallow the spaces after them.
    stripping: set[str] = field(default_factory=set)
    # What the tokenizer does and llama.cpp does not, in words.
    losses: list[str] = field(default_factory=list)

    @property
    def added(self) -> dict[int, str]:
        return {number: self.tokens[number] for number, kind in enumerate(self.types) if kind in ADDED_TYPES}

    @property
    def strips_like_phi3(self) -> bool:
        added = set(self.added.values())
        return bool(self.stripping) and added >= _STRIPPING_NEEDS and self.stripping == added - _UNSTRIPPED

    def stops_by_name(self) -> list[int]:
        named = {token: number for number, token in self.added.items() if token in _STOP_NAMES}
        if {"<|return|>", "<|call|>"} <= named.keys():  # gpt-oss goes on after the end of a message
            named.pop("<|end|>", None)
        return [number for number in named.values() if self.types[number] == TokenType.CONTROL]

    def metadata(self, rule: str) -> dict[str, Any]:
        result: dict[str, Any] = {KEYS.MODEL: self.kind, KEYS.PRE: rule, KEYS.LIST: self.tokens}
        if self.kind == SENTENCEPIECE:
            # llama.cpp looks for added tokens before it marks the spaces.
            runs = {n: " " * len(token) for n, token in self.added.items() if not token.strip(SPACE)}
            result[KEYS.LIST] = [runs.get(number, token) for number, token in enumerate(self.tokens)]
            result |= {KEYS.SCORES: np.array(self.scores, np.float32), KEYS.ADD_PREFIX: self.adds_space}
        else:
            result[KEYS.MERGES] = self.merges
        result[KEYS.TOKEN_TYPE] = np.array(self.types, np.int32)
        result |= {_ROLES[role]: number for role, number in self.special.items()}
        implied = {self.special.get("eos"), *self.stops_by_name()}
        result |= zip(_FURTHER_STOPS, (stop for stop in self.stops if stop not in implied), strict=False)
        result |= {KEYS.ADD_BOS: self.adds_bos, KEYS.ADD_EOS: self.adds_eos}
        return result | ({Keys.General.NAME: "Phi-3"} if self.strips_like_phi3 else {})

    @staticmethod
    def of(metadata: Metadata) -> "Vocabulary":
        """As llama.cpp reads it, with its defaults."""
        check_single_values(metadata)
        kind, tokens = metadata[KEYS.MODEL], _texts(metadata, KEYS.LIST)
        is_pieces = kind == SENTENCEPIECE
        result = Vocabulary(
            kind=kind,
            tokens=tokens,
            types=_numbers(metadata, KEYS.TOKEN_TYPE, len(tokens), TokenType.NORMAL),
            merges=[] if is_pieces else _texts(metadata, KEYS.MERGES),
            scores=_numbers(metadata, KEYS.SCORES, len(tokens), 0) if is_pieces else [],
            splitting=None if is_pieces else RULES.get(rule_name(metadata)),
            special=special_tokens(metadata),
            adds_bos=bool(metadata.get(KEYS.ADD_BOS, is_pieces or rule_name(metadata) in ADDING_BOS)),
            adds_eos=bool(metadata.get(KEYS.ADD_EOS, False)),
            adds_space=is_pieces and bool(metadata.get(KEYS.ADD_PREFIX, True)),
        )
        stated = (result.special.get("eos"), *(metadata.get(key) for key in _FURTHER_STOPS))
        stops = [int(each) for each in stated if _is_id(each, len(tokens))]
        result.stops = list(dict.fromkeys([*stops, *result.stops_by_name()]))
        for number, token in result.added.items() if is_pieces else ():
            if not token.strip(" "):
                tokens[number] = SPACE * len(token)
        if strips_spaces(metadata):
            result.stripping = set(result.added.values()) - _UNSTRIPPED
        return result


def check_single_values(metadata: Metadata) -> None:
    for key in (KEYS.MODEL, KEYS.PRE):
        if not isinstance(metadata.get(key, ""), str):
            raise _malformed(key, "a string")
    for key in (KEYS.ADD_BOS, KEYS.ADD_EOS, KEYS.ADD_PREFIX):
        if not isinstance(metadata.get(key, False), bool | np.bool_):
            raise _malformed(key, "true or false")


def rule_name(metadata: Metadata) -> str:
    return str(metadata.get(KEYS.PRE) or FALLBACK)


def strips_spaces(metadata: Metadata) -> bool:
    return bool(_STRIPPING_NAME.search(str(metadata.get(Keys.General.NAME, ""))))


def lacking_for_stripping(tokens: list[str]) -> list[str]:
    return sorted(_STRIPPING_NEEDS.difference(tokens))


def token_count(metadata: Metadata) -> int:
    tokens = metadata.get(KEYS.LIST, ())
    return len(tokens) if hasattr(tokens, "__len__") else 0


def special_tokens(metadata: Metadata) -> dict[str, int]:
    """The id of each role. Like llama.cpp, this passes over an id that is not in the vocabulary."""
    count, defaults = token_count(metadata), _DEFAULT_IDS.get(str(metadata.get(KEYS.MODEL)), {})
    stated = ((role, metadata.get(key)) for role, key in _ROLES.items())
    return {role: int(number) for role, number in (*defaults.items(), *stated) if _is_id(number, count)}


def _is_id(value: Any, count: int) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and 0 <= int(value) < count


def _texts(metadata: Metadata, key: str) -> list[str]:
    value = metadata.get(key)
    if value is not None and not np.isscalar(value):
        texts = list(value)
        if all(isinstance(text, str) for text in texts):
            return texts
    raise _malformed(key, "a list of strings")


def _numbers(metadata: Metadata, key: str, count: int, default: int) -> list[Any]:
    if key not in metadata:
        return [default] * count
    values = np.asarray(metadata[key])
    if values.ndim != 1 or values.dtype.kind not in "iuf" or len(values) < count:
        raise _malformed(key, f"a number for each of the {count:,} tokens")
    return list(values[:count].tolist())


def _malformed(key: str, expected: str) -> CheckpointError:
    message = "the tokenizer's metadata is missing or malformed"
    return damaged(
        "tokenizer-invalid", message, tensor=key, expected=expected, fix="Convert the model again."
    )
