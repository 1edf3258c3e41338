"""From GGUF metadata to the files of a tokenizer that gives llama.cpp's ids."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial

from gguf import TokenType

from weighbridge.formats.common.tokenizer_files import FAST, GENERATION, REBUILT, SETTINGS
from weighbridge.formats.gguf.tokenizer.splitting import RULES, pre_tokenizer
from weighbridge.formats.gguf.tokenizer.vocabulary import (
    ABSENT,
    BYTE_LEVEL,
    KEYS,
    SENTENCEPIECE,
    SPACE,
    Metadata,
    Vocabulary,
    check_single_values,
    rule_name,
    special_tokens,
    token_count,
)
from weighbridge.ir.checkpoint import Json
from weighbridge.storage.text import json_bytes

_NAMED_TEMPLATE = re.compile(re.escape(KEYS.CHAT_TEMPLATE) + r"\.([\w-]{1,100})")
# No trainer makes longer pieces, and trying every cut of one takes quadratic time.
_LONGEST_MERGED = 512


def tokenizer_files(metadata: Metadata) -> dict[str, Callable[[], bytes]]:
    """By name, what makes each file. Nothing is built until one is called.

    `tokenizer.json` is left out for a kind or a splitting rule that we cannot describe.
    """
    check_single_values(metadata)
    kind = metadata.get(KEYS.MODEL, ABSENT)
    if kind == ABSENT:
        return {}
    origin = {"model": kind, "splitting_rule": rule_name(metadata), "tokens": token_count(metadata)}
    files: dict[str, Callable[[], bytes]] = {SETTINGS: lambda: json_bytes({REBUILT: origin})}
    if kind in (SENTENCEPIECE, BYTE_LEVEL):
        vocabulary = cache(partial(Vocabulary.of, metadata))
        files[SETTINGS] = lambda: json_bytes(_settings(vocabulary()) | {REBUILT: origin})
        files[GENERATION] = lambda: json_bytes(special_ids(metadata) | _stops(vocabulary()))
        if kind == SENTENCEPIECE or rule_name(metadata) in RULES:
            files[FAST] = lambda: fast_tokenizer(vocabulary()).encode()
    for key in metadata:
        named = _NAMED_TEMPLATE.fullmatch(key)
        if (named or key == KEYS.CHAT_TEMPLATE) and isinstance(metadata[key], str):
            name = f"additional_chat_templates/{named[1]}.jinja" if named else "chat_template.jinja"
            files[name] = metadata[key].encode
    return files


def special_ids(metadata: Metadata) -> Json:
    """As a model's config names them."""
    ids = special_tokens(metadata)
    return {f"{role}_token_id": ids[role] for role in ("bos", "eos", "pad") if role in ids}


def fast_tokenizer(vocabulary: Vocabulary) -> str:
    """The text of `tokenizer.json`."""
    numbers = {
        token: number
        for number, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if kind != TokenType.UNUSED or token != f"[PAD{number}]"
    }
    model: Json = {"type": "BPE", "vocab": numbers, "merges": vocabulary.merges}
    if vocabulary.splitting:
        model["ignore_merges"] = vocabulary.splitting.takes_whole_words
        cuts = pre_tokenizer(vocabulary.splitting)
        stages: Json = {"normalizer": None, "pre_tokenizer": cuts, "decoder": cuts["pretokenizers"][-1]}
    else:
        unknown = vocabulary.tokens[vocabulary.special["unk"]] if "unk" in vocabulary.special else None
        model |= {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
        model["merges"] = vocabulary.merges or _merges_by_score(vocabulary)
        stages = _space_stages(vocabulary.adds_space)
    rest = {"added_tokens": list(_added_tokens(vocabulary)), "post_processor": _surroundings(vocabulary)}
    document = {"version": "1.0", "truncation": None, "padding": None} | rest | stages | {"model": model}
    return json.dumps(document, ensure_ascii=False)


def _settings(vocabulary: Vocabulary) -> Json:
    # A role that is left out would get the default of whichever class transformers picks.
    absent = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    roles = {f"{role}_token": vocabulary.tokens[number] for role, number in vocabulary.special.items()}
    flags = {"add_bos_token": vocabulary.adds_bos, "add_eos_token": vocabulary.adds_eos}
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return plain | absent | roles | flags | {"model_input_names": ["input_ids", "attention_mask"]}


def _stops(vocabulary: Vocabulary) -> Json:
    return {"eos_token_id": vocabulary.stops} if vocabulary.stops else {}


def _added_tokens(vocabulary: Vocabulary) -> Iterator[Json]:
    finds_runs = vocabulary.kind == SENTENCEPIECE and not vocabulary.adds_space
    for number, token in vocabulary.added.items():
        yield {
            "id": number,
            "content": token,
            "single_word": False,
            "lstrip": False,
            "rstrip": token in vocabulary.stripping,
            "normalized": finds_runs and not token.strip(SPACE),
            "special": vocabulary.types[number] != TokenType.USER_DEFINED,
        }


def _merges_by_score(vocabulary: Vocabulary) -> list[list[str]]:
    """Every way to make a piece of two others. Of equal scores, a long left part stands for the leftmost."""
    rows = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    scores = {token: score for token, kind, score in rows if kind == TokenType.NORMAL}
    merges = [
        [token[:cut], token[cut:]]
        for token in scores
        if len(token) <= _LONGEST_MERGED
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _space_stages(adds_space: bool) -> Json:
    marking: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    unmarking: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    unmarking += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        marking.insert(0, {"type": "Prepend", "prepend": SPACE})
        unmarking.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": unmarking},
    }


def _surroundings(vocabulary: Vocabulary) -> Json:
    before, after = (
        [vocabulary.special[role]] if is_added and role in vocabulary.special else []
        for role, is_added in (("bos", vocabulary.adds_bos), ("eos", vocabulary.adds_eos))
    )
    names = {number: vocabulary.tokens[number] for number in (*before, *after)}

    def around(text: str, type_id: int) -> list[Json]:
        first, last = (
            [{"SpecialToken": {"id": names[number], "type_id": type_id}} for number in side]
            for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": [*around("A", 0), *around("B", 1)],
        "special_tokens": {name: {"id": name, "ids": [n], "tokens": [name]} for n, name in names.items()},
    }
