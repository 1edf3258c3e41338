"""A checkpoint's tokenizer, and text as windows of tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from weighbridge.inference.architecture import model_config
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import WeighbridgeError

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)


def find_tokenizer(checkpoint: Checkpoint) -> Any | None:
    """The checkpoint's own tokenizer, or its base's. None if neither has one."""
    folder = tokenizer_folder(checkpoint)
    if folder is None:
        return None
    config = model_config(checkpoint.config, checkpoint.origin.label)
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # each tokenizer class fails in its own way
        raise WeighbridgeError(f"{folder}: the tokenizer cannot be loaded: {error}") from error


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = find_tokenizer(checkpoint)
    if tokenizer is None:
        raise WeighbridgeError(
            f"{checkpoint.origin.label} has no tokenizer, so it cannot read text. "
            "Copy tokenizer.json and tokenizer_config.json from the original model."
        )
    return tokenizer


def encode(tokenizer: Any, text: str, limit: int) -> list[int]:
    """The first `limit` tokens, without special ones. Of a long text, only the start is tokenized."""
    characters = 8 * limit + 1024
    while True:
        tokens: list[int] = tokenizer(text[:characters], add_special_tokens=False, verbose=False)["input_ids"]
        # The cut can change the last few tokens.
        if characters >= len(text) or len(tokens) > limit + 64:
            return tokens[:limit]
        characters *= 4


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text. Some models predict nothing without it."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def context_length(checkpoint: Checkpoint, wanted: int) -> int:
    config = text_config(checkpoint.config)
    limits = [config.get(key) for key in ("max_position_embeddings", "n_positions", "max_seq_len")]
    return min([wanted, *(limit for limit in limits if isinstance(limit, int) and limit > 1)])


def cut_windows(tokens: Sequence[int], length: int, opening: Sequence[int] = ()) -> list[torch.Tensor]:
    """Windows of `length`, each starting with `opening`. The last may be shorter."""
    step = length - len(opening)
    windows = [
        torch.tensor([*opening, *tokens[start : start + step]]) for start in range(0, len(tokens), step)
    ]
    return [window for window in windows if len(window) > 1]


def tokenizer_folder(checkpoint: Checkpoint) -> Path | None:
    for name in _VOCABULARY_FILES:
        if name in checkpoint.side_files:
            return checkpoint.side_files[name].parent
    for origin in filter(None, (checkpoint.origin, checkpoint.base)):
        folder = origin.root.parent if origin.root.is_file() else origin.root
        if any((folder / name).is_file() for name in _VOCABULARY_FILES):
            return folder
    return None
