"""A calibration file as windows of tokens."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from weighbridge.inference.tokenizer import (
    context_length,
    cut_windows,
    encode,
    load_tokenizer,
    opening_tokens,
)
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.text import read_text

DEFAULT_TOKENS = 131_072
FEWEST_TOKENS = 32
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PACKED_SUFFIXES = (".parquet", ".arrow", ".gz", ".zst", ".zip")
_OPENS_A_RECORD = re.compile(r'\s*\{ *"[^"\n]*" *:')
# Windows grow with the text, once there are enough of them to be varied.
_SHORTEST_WINDOW, _LONGEST_WINDOW, _ENOUGH_WINDOWS = 512, 2048, 64


def read_windows(path: Path, checkpoint: Checkpoint, limit: int | None = None) -> list[torch.Tensor]:
    """The file's first `limit` tokens. Its documents follow one another, so nothing is padded."""
    if path.suffix.lower() in _PACKED_SUFFIXES:
        raise WeighbridgeError(f"{path}: unpack or export the calibration data as plain text or JSON Lines")
    limit, text = limit or DEFAULT_TOKENS, read_text(path)
    if not text.strip():
        raise WeighbridgeError(f"{path}: the calibration file is empty")
    tokenizer = cache(partial(load_tokenizer, checkpoint))
    tokens: list[int] = []
    for place, record in _records(path, text):
        tokens += _tokens_of(record, place, tokenizer, limit - len(tokens))
        if len(tokens) >= limit:
            break
    tokens = tokens[:limit]
    if len(tokens) < FEWEST_TOKENS:
        raise WeighbridgeError(
            f"{path}: {len(tokens)} tokens are too few to calibrate on. "
            f"At least {FEWEST_TOKENS} are needed, and about {DEFAULT_TOKENS:,} serve well."
        )
    opening = opening_tokens(tokenizer()) if tokenizer.cache_info().currsize else []
    if tokens[: len(opening)] == opening:
        del tokens[: len(opening)]
    length = min(
        max(len(tokens) // _ENOUGH_WINDOWS // _SHORTEST_WINDOW, 1) * _SHORTEST_WINDOW, _LONGEST_WINDOW
    )
    return cut_windows(tokens, context_length(checkpoint, length), opening)


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each document, with its place for messages. Plain text is one document."""
    whole = _parsed(text)
    if isinstance(whole, list):
        yield from ((f"{path}, entry {number}", record) for number, record in enumerate(whole, 1))
    elif isinstance(whole, dict):
        yield str(path), whole
    elif path.suffix.lower() in _JSON_SUFFIXES or _OPENS_A_RECORD.match(text):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{path}, line {number}", _parsed(line)
    else:
        yield str(path), {"text": text}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _tokens_of(record: Any, place: str, tokenizer: Callable[[], Any], room: int) -> list[int]:
    match record:
        case {"input_ids": list(tokens)} if all(
            type(token) is int and 0 <= token < 2**31 for token in tokens
        ):
            return tokens
        case {"input_ids": _}:
            raise WeighbridgeError(f'{place}: "input_ids" must be one flat list of token ids')
        case {"messages": list(messages)} if messages:
            return _encoded(_conversation(tokenizer(), messages, place), place, tokenizer(), room)
        case {"text": str(text)} | str(text):
            tokens, end = _encoded(text, place, tokenizer(), room), tokenizer().eos_token_id
            return [*tokens, end] if tokens and end is not None else tokens
    raise WeighbridgeError(f'{place}: expected a JSON object with "text", "messages" or "input_ids"')


def _encoded(text: str, place: str, tokenizer: Any, room: int) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WeighbridgeError(f"{place}: the text holds half of a surrogate pair") from error
    return encode(tokenizer, text, room)


def _conversation(tokenizer: Any, messages: list[Any], place: str) -> str:
    # A template renders absent content as nothing.
    if not all(
        isinstance(message, dict) and "role" in message and message.keys() & {"content", "tool_calls"}
        for message in messages
    ):
        raise WeighbridgeError(f'{place}: each of the "messages" needs a "role" and a "content"')
    if not tokenizer.chat_template:
        raise WeighbridgeError(
            f'{place}: "messages" need a chat template, and the tokenizer has none. Use "text".'
        )
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template can raise anything
        raise WeighbridgeError(f"{place}: the chat template rejects these messages: {error}") from error
