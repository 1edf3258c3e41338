"""The tokens that both models are run on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from weighbridge.inference.tokenizer import (
    context_length,
    cut_windows,
    encode,
    find_tokenizer,
    opening_tokens,
)
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.storage.text import read_text
from weighbridge.verifiers.job import CheckOptions

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")
WINDOW_TOKENS = 512
_DEFAULT_TOKENS = 8192
_RANDOM_TOKENS = 1024
_FEWEST_TOKENS = 16
# With fewer different tokens than this, attention has nothing to choose between.
_FEWEST_DISTINCT = 4


@dataclass(frozen=True)
class Sample:
    windows: list[torch.Tensor]
    # What the tokens are, in words that follow "on 1,024".
    kind: str
    findings: list[Finding]


def choose_sample(
    checkpoint: Checkpoint, reference: Checkpoint, options: CheckOptions, longest: int = WINDOW_TOKENS
) -> Sample:
    if options.max_tokens is not None and options.max_tokens < _FEWEST_TOKENS:
        raise WeighbridgeError(f"--max-tokens must be at least {_FEWEST_TOKENS}, not {options.max_tokens}")
    length = min(context_length(model, longest) for model in (checkpoint, reference))
    path = Path(options.text or BUILT_IN_TEXT).expanduser()
    text = read_text(path)
    tokenizers = [found for model in (reference, checkpoint) if (found := find_tokenizer(model)) is not None]
    if not tokenizers:
        if options.text is not None:
            raise WeighbridgeError(
                f"{path} cannot be used: neither checkpoint has a tokenizer. "
                "Copy the tokenizer's files into one of them, or leave out --text to run on random tokens."
            )
        return _random_sample(reference, options.max_tokens or _RANDOM_TOKENS, length, "no tokenizer")
    tokens, *others = (encode(each, text, options.max_tokens or _DEFAULT_TOKENS) for each in tokenizers)
    if len(tokens) < _FEWEST_TOKENS:
        raise WeighbridgeError(f"{path} has {len(tokens)} tokens, and the model check needs {_FEWEST_TOKENS}")
    findings = []
    if others and (others[0], opening_tokens(tokenizers[1])) != (tokens, opening_tokens(tokenizers[0])):
        message = "its tokenizer gives other tokens than the reference's, which both models were run on"
        fix = "Copy the tokenizer's files from the reference."
        findings.append(Finding("tokenizer-differs", "error", message, checkpoint.origin.label, fix=fix))
    is_unread = options.text is None and len(set(tokens)) < _FEWEST_DISTINCT
    if is_unread and "vocab_size" in text_config(reference.config):
        cause = "the tokenizer cannot read the built-in text"
        noise = _random_sample(reference, options.max_tokens or _RANDOM_TOKENS, length, cause)
        return replace(noise, findings=[*findings, *noise.findings])
    kind = f"tokens of {path.name if options.text else 'the built-in text'}"
    return Sample(cut_windows(tokens, length, opening_tokens(tokenizers[0])), kind, findings)


def _random_sample(reference: Checkpoint, count: int, length: int, cause: str) -> Sample:
    vocabulary = text_config(reference.config).get("vocab_size")
    if not isinstance(vocabulary, int) or vocabulary < 2:
        raise WeighbridgeError(
            f"{reference.origin.label} has no tokenizer, and no config that gives vocab_size"
        )
    tokens = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    message = f"the models ran on seeded random tokens and not on text ({cause})"
    finding = Finding("tokenizer-absent", "info", message, fix="The perplexities mean nothing here.")
    return Sample(cut_windows(tokens, length), f"random tokens ({cause})", [finding])
