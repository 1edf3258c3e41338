"""From a checkpoint's tokenizer files to GGUF metadata."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

from gguf import TokenType
from pydantic_core import from_json

from weighbridge.families.sizes import whole_numbers
from weighbridge.formats.common.tokenizer_files import FAST, SETTINGS, TokenizerFiles
from weighbridge.formats.gguf.tokenizer import splitting
from weighbridge.formats.gguf.tokenizer.vocabulary import (
    ABSENT,
    ADDED_TYPES,
    BYTE_LEVEL,
    KEYS,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    Vocabulary,
)
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError, damaged
from weighbridge.storage.text import refuse_lfs_pointer

_PIECES, _WORDS, _MERGES = "tokenizer.model", "vocab.json", "merges.txt"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_UNMERGED_SCORE = -1e9
# Far above any real vocabulary. One stray id would otherwise fill the memory with padding.
_MOST_TOKENS = 1 << 22
_OPTION = "--splitting-rule"
_LAST_READ: dict[bytes, Vocabulary] = {}


def tokenizer_metadata(
    side_files: Mapping[str, Path | bytes], config: Json, rows: int, splitting_rule: str | None = None
) -> dict[str, Any]:
    """The keys of a tokenizer, padded to the embedding's `rows`. `splitting_rule` overrides its own."""
    if splitting_rule not in (None, ABSENT, *splitting.KNOWN_NAMES):
        names = ", ".join(sorted(splitting.KNOWN_NAMES))
        raise WeighbridgeError(f"{_OPTION} {splitting_rule!r} is not {ABSENT}, or one of {names}")
    files = TokenizerFiles(side_files, config)
    if splitting_rule == ABSENT or not files.vocabularies:
        return {KEYS.MODEL: ABSENT}
    vocabulary = read_vocabulary(files, rows)
    _take_ids_of_configs(vocabulary, [files.generation, config, text_config(config)])
    metadata = vocabulary.metadata(_rule(vocabulary, splitting_rule))
    templates = {name: text for name, (_, text) in files.templates().items()}
    if "default" in templates:
        metadata[KEYS.CHAT_TEMPLATE] = templates.pop("default")
    metadata |= {KEYS.CHAT_TEMPLATE_N.format(name=name): text for name, text in templates.items()}
    return metadata | ({KEYS.CHAT_TEMPLATES: list(templates)} if templates else {})


def read_vocabulary(files: TokenizerFiles, rows: int | None = None) -> Vocabulary:
    """From the file that transformers prefers. Raises `UnsupportedError` for a kind that GGUF lacks."""
    if FAST in files.files:
        name, read = FAST, _read_fast
    elif _PIECES in files.files:
        name, read = _PIECES, _read_pieces
    elif {_WORDS, _MERGES} <= files.files.keys():
        name, read = _WORDS, _read_words
    else:
        raise _unsupported(files.vocabularies[0], f"it is not {FAST}; transformers can save it as that")
    with _parsing(name):
        vocabulary = read(files)
    with _parsing(SETTINGS):
        _take_settings(vocabulary, files)
    if rows is not None:
        _fit(vocabulary, rows, name)
    return vocabulary


def _rule(vocabulary: Vocabulary, given: str | None) -> str:
    if vocabulary.kind == SENTENCEPIECE:
        if given not in (None, splitting.FALLBACK):
            raise WeighbridgeError(f"{_OPTION} is for byte-level tokenizers, and this one is SentencePiece")
        return splitting.FALLBACK
    if name := given or splitting.name_of(vocabulary.splitting):
        return name
    found = f" ({' then '.join(vocabulary.splitting.patterns)[:300]})" if vocabulary.splitting else ""
    raise UnsupportedError(
        f"the tokenizer's splitting rule{found} is not one that we know llama.cpp to have, and with a wrong "
        f"one the model gets other token ids. If llama.cpp has it, give its name with {_OPTION}."
    )


def _read_fast(files: TokenizerFiles) -> Vocabulary:
    """A conversion asks for the same file while it plans, writes and reads back."""
    digest = hashlib.sha256(files.read(FAST)).digest()
    if (read := _LAST_READ.get(digest)) is None:
        _LAST_READ.clear()
        read = _LAST_READ[digest] = _fast_vocabulary(_document(files, FAST))
    return Vocabulary(**{name: copy(value) for name, value in vars(read).items()})


def _fast_vocabulary(document: Json) -> Vocabulary:
    model = document["model"]
    if "merges" not in model:
        raise _unsupported(FAST, f"its model is {model.get('type')}, and not BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(key):
            raise _unsupported(FAST, f"it sets {key}")
    cuts = _steps(document.get("pre_tokenizer"), "pretokenizers")
    normalizers = _steps(document.get("normalizer"), "normalizers")
    is_bytes = any(step["type"] == "ByteLevel" for step in cuts)
    vocabulary = _numbered(BYTE_LEVEL if is_bytes else SENTENCEPIECE, model.pop("vocab"))
    vocabulary.merges = [each if isinstance(each, str) else " ".join(each) for each in model.pop("merges")]
    if is_bytes:
        vocabulary.splitting = splitting.read_splitting(cuts, bool(model.get("ignore_merges")))
        if splitting.RULES.get(splitting.name_of(vocabulary.splitting) or "") not in (
            None,
            vocabulary.splitting,
        ):
            vocabulary.losses.append("it treats a word that is a token in another way (ignore_merges)")
        if any(step["type"] != "NFC" for step in normalizers):
            raise _unsupported(FAST, "it normalizes text")
        vocabulary.losses += ["it composes accents (NFC)"] if normalizers else []
    else:
        _take_spaces(vocabulary, [*normalizers, *cuts])
        _score_by_merges(vocabulary)
    for token in document.get("added_tokens", []):
        _add(vocabulary, token["id"], token)
    if not is_bytes:
        _score_by_merges(vocabulary)  # merges that give an added token no longer count
    for step in _steps(document.get("post_processor"), "processors"):
        _take_surroundings(vocabulary, step)
    if model.get("unk_token") in vocabulary.tokens:
        vocabulary.special["unk"] = vocabulary.tokens.index(model["unk_token"])
    return vocabulary


def _take_spaces(vocabulary: Vocabulary, steps: list[Json]) -> None:
    """SentencePiece marks each space, and may put one before the text."""
    marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                vocabulary.adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # no space is left to cut at
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces = True
                if step.get("prepend_scheme") != "never":
                    vocabulary.adds_space = True
                    vocabulary.losses.append("it does not always put a space before a stretch of text")
            case _:
                raise _unsupported(FAST, f"it has a {step['type']} step that SentencePiece in GGUF lacks")
    if not marks_spaces:
        raise _unsupported(FAST, "it is neither byte-level nor SentencePiece")


def _score_by_merges(vocabulary: Vocabulary) -> None:
    """SentencePiece first joins the pair whose result has the highest score."""
    results, added = (merge.replace(" ", "") for merge in vocabulary.merges), set(vocabulary.added.values())
    merged = dict.fromkeys(token for token in results if token not in added)
    ranks = {token: float(-rank) for rank, token in enumerate(merged)}
    vocabulary.scores = [ranks.get(token, _UNMERGED_SCORE) for token in vocabulary.tokens]
    for number, token in enumerate(vocabulary.tokens):
        if _BYTE_TOKEN.fullmatch(token):
            vocabulary.types[number] = TokenType.BYTE


def _take_surroundings(vocabulary: Vocabulary, step: Json) -> None:
    if step["type"] == "ByteLevel":
        return
    if step["type"] != "TemplateProcessing":
        raise _unsupported(FAST, f"its post-processor is {step['type']}")
    before: list[int] = []
    after: list[int] = []
    side = before
    for part in step["single"]:
        if "Sequence" in part:
            side = after
        else:
            side += step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
    if len(before) > 1 or len(after) > 1:
        raise _unsupported(FAST, "it puts several tokens before or after a text")
    vocabulary.adds_bos, vocabulary.adds_eos = bool(before), bool(after)
    vocabulary.special |= {role: int(ids[0]) for role, ids in (("bos", before), ("eos", after)) if ids}


def _read_pieces(files: TokenizerFiles) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    data, model = files.read(_PIECES), sentencepiece_model_pb2.ModelProto()
    refuse_lfs_pointer(data, _PIECES)
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise ValueError("not a SentencePiece model") from error
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE:
        raise _unsupported(_PIECES, "its model is not BPE")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise _unsupported(_PIECES, "it normalizes text")
    adds_space = files.settings.get("add_prefix_space")
    ids = {"unk": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id, "pad": trainer.pad_id}
    return Vocabulary(
        kind=SENTENCEPIECE,
        tokens=[piece.piece for piece in model.pieces],
        types=[piece.type for piece in model.pieces],  # GGUF numbers them as SentencePiece does
        scores=[piece.score for piece in model.pieces],
        special={role: number for role, number in ids.items() if 0 <= number < len(model.pieces)},
        adds_bos=bool(files.settings.get("add_bos_token", True)),
        adds_eos=bool(files.settings.get("add_eos_token")),
        adds_space=bool(normalizer.add_dummy_prefix if adds_space is None else adds_space),
    )


def _read_words(files: TokenizerFiles) -> Vocabulary:
    vocabulary = _numbered(BYTE_LEVEL, _document(files, _WORDS))
    lines = files.read(_MERGES).decode("utf-8-sig").splitlines()
    vocabulary.merges = [line for line in lines if line and not line.startswith("#version")]
    if not files.settings.get("add_prefix_space"):
        vocabulary.splitting = splitting.splitting_of_class(files.settings)
    vocabulary.adds_bos = bool(files.settings.get("add_bos_token"))
    vocabulary.adds_eos = bool(files.settings.get("add_eos_token"))
    return vocabulary


def _take_settings(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    settings = _document(files, SETTINGS)
    for text, number in _document(files, "added_tokens.json").items():
        if number >= len(vocabulary.tokens) or vocabulary.types[number] == TokenType.UNUSED:
            _add(vocabulary, number, {"content": text})
    for number, token in settings.get("added_tokens_decoder", {}).items():
        _add(vocabulary, int(number), token)
    numbers = {token: number for number, token in enumerate(vocabulary.tokens)}
    # What the post-processor puts around a text is what llama.cpp must put there.
    fixed = {"bos": vocabulary.adds_bos, "eos": vocabulary.adds_eos} if FAST in files.files else {}
    stated = files.stated_tokens()
    for role in ROLES:
        if (number := numbers.get(stated.get(f"{role}_token", ""))) is not None and not fixed.get(role):
            vocabulary.special[role] = number
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    for token in (*stated.values(), *(listed.values() if isinstance(listed, dict) else listed)):
        text = token["content"] if isinstance(token, dict) else token
        if text in numbers and vocabulary.types[numbers[text]] not in ADDED_TYPES:
            _add(vocabulary, numbers[text], {"content": text, "special": True})
    if vocabulary.kind == SENTENCEPIECE and "unk" in vocabulary.special:
        vocabulary.types[vocabulary.special["unk"]] = TokenType.UNKNOWN
    if vocabulary.stripping and not vocabulary.strips_like_phi3:
        vocabulary.losses.append("its added tokens swallow the spaces after them")
    vocabulary.losses = list(dict.fromkeys(vocabulary.losses))


def _take_ids_of_configs(vocabulary: Vocabulary, configs: list[Json]) -> None:
    def ids(role: str) -> list[int]:
        stated = (config[key] for config in configs if config.get(key := f"{role}_token_id") is not None)
        return [each for each in whole_numbers(next(stated, [])) if 0 <= each < len(vocabulary.tokens)]

    vocabulary.stops = ids("eos")
    # Without a key, llama.cpp takes an arbitrary token for these.
    for role in ("bos", "eos"):
        for number in ids(role)[:1]:
            vocabulary.special.setdefault(role, number)


def _numbered(kind: str, numbers: dict[str, int]) -> Vocabulary:
    vocabulary = Vocabulary(kind=kind, tokens=[], types=[])
    if min(numbers.values()) < 0 or len(set(numbers.values())) < len(numbers):
        raise ValueError("ids are negative, or given twice")
    _pad(vocabulary, max(numbers.values()) + 1)
    for token, number in numbers.items():
        vocabulary.tokens[number], vocabulary.types[number] = token, TokenType.NORMAL
    return vocabulary


def _add(vocabulary: Vocabulary, number: int, token: Json) -> None:
    text = token["content"]
    if number < 0 or not isinstance(text, str):
        raise ValueError(f"the added token {number} is malformed")
    _pad(vocabulary, number + 1)
    is_merged = vocabulary.merges and vocabulary.scores and vocabulary.scores[number] != _UNMERGED_SCORE
    if is_merged and not text.strip(SPACE) and not token.get("normalized"):
        return  # Gemma lists its runs of spaces as added, but it is the merges that find them in a text
    vocabulary.tokens[number] = text
    vocabulary.types[number] = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
    if token.get("rstrip"):
        vocabulary.stripping.add(text)
    if token.get("lstrip") or token.get("single_word"):
        vocabulary.losses.append("its added tokens depend on the text before them")


def _pad(vocabulary: Vocabulary, count: int) -> None:
    if count > _MOST_TOKENS:
        raise ValueError(f"an id is above the limit of {_MOST_TOKENS:,}")
    numbers = range(len(vocabulary.tokens), count)
    vocabulary.tokens += [f"[PAD{number}]" for number in numbers]
    vocabulary.types += [TokenType.UNUSED] * len(numbers)
    if vocabulary.kind == SENTENCEPIECE:
        vocabulary.scores += [_UNMERGED_SCORE] * len(numbers)


def _fit(vocabulary: Vocabulary, rows: int, file: str) -> None:
    """llama.cpp wants a token for each row. An added token without a row is of no use to the model."""
    if TokenType.NORMAL in vocabulary.types[rows:] or any(n >= rows for n in vocabulary.special.values()):
        message = "the tokenizer gives ids for which the embedding has no row"
        raise damaged("tokenizer-invalid", message, file=file, expected=rows, found=len(vocabulary.tokens))
    del vocabulary.tokens[rows:], vocabulary.types[rows:], vocabulary.scores[rows:]
    _pad(vocabulary, rows)
    if len(set(vocabulary.tokens)) < rows:
        raise damaged("tokenizer-invalid", "two ids have the same token, which llama.cpp refuses", file=file)


def _steps(step: Json | None, key: str) -> list[Json]:
    if step is None:
        return []
    return [each for part in step[key] for each in _steps(part, key)] if key in step else [step]


def _document(files: TokenizerFiles, name: str) -> Json:
    data = files.read(name) if name in files.files else b"{}"
    refuse_lfs_pointer(data, name)
    with _parsing(name):
        # This parser shares equal strings, which halves the memory that merges take.
        encoding = json.detect_encoding(data)
        return dict(from_json(data if encoding == "utf-8" else data.decode(encoding)))


@contextmanager
def _parsing(file: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        message, fix = "the tokenizer's file is malformed", "Restore the file from its source."
        raise damaged("tokenizer-invalid", message, file=file, found=cause, fix=fix) from error


def _unsupported(file: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file}: GGUF cannot hold this tokenizer, since {reason}. "
        f"`{_OPTION} {ABSENT}` writes a file without a tokenizer, which takes only token ids."
    )
