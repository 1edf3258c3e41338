"""What llama.cpp makes of a GGUF file's tokenizer."""

from collections import Counter
from collections.abc import Iterator

from gguf import Keys

from weighbridge.formats.gguf.tokenizer.splitting import FALLBACK, KNOWN_NAMES
from weighbridge.formats.gguf.tokenizer.vocabulary import (
    ABSENT,
    BYTE_LEVEL,
    KEYS,
    SENTENCEPIECE,
    Metadata,
    Vocabulary,
    lacking_for_stripping,
    rule_name,
    strips_spaces,
)
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.llama_cpp.rules import REWRITE, metadata_of, rejected
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored

_OTHER_KINDS = ("bert", "t5", "rwkv", "plamo2", "gemma4")


def tokenizer_problems(stored: Stored) -> Iterator[Problem]:
    metadata = metadata_of(stored)
    kind = str(metadata.get(KEYS.MODEL))
    embedding = stored.source.tensors.get("token_embd.weight")
    if kind in (ABSENT, "no_vocab"):
        yield limit("the file has no tokenizer, so llama.cpp takes only token ids", None, Effect.CAVEAT)
        key = Keys.LLM.VOCAB_SIZE.format(arch=metadata[Keys.General.ARCHITECTURE])
        count = metadata.get(key)
    elif kind in (BYTE_LEVEL, SENTENCEPIECE):
        vocabulary = Vocabulary.of(metadata)
        yield from _tokens(metadata, vocabulary)
        yield from _byte_level(metadata, vocabulary) if kind == BYTE_LEVEL else _pieces(vocabulary)
        key, count = KEYS.LIST, len(vocabulary.tokens)
    else:
        if kind not in _OTHER_KINDS:
            yield rejected("the file names no kind of tokenizer that llama.cpp has", KEYS.MODEL, None, kind)
        return
    if embedding is not None and count != embedding.shape[0]:
        yield rejected(
            "llama.cpp needs one token for each row of the embedding", key, embedding.shape[0], count
        )


def _tokens(metadata: Metadata, vocabulary: Vocabulary) -> Iterator[Problem]:
    if twice := [token for token, count in Counter(vocabulary.tokens).items() if count > 1 and token]:
        yield rejected("llama.cpp aborts on a token that has two ids", KEYS.LIST, None, repr(twice[0]))
    if strips_spaces(metadata) and (lacking := lacking_for_stripping(vocabulary.tokens)):
        message = "by this name llama.cpp takes the model for Phi-3, and fails without that model's tokens"
        yield rejected(message, Keys.General.NAME, ", ".join(lacking), metadata[Keys.General.NAME])


def _byte_level(metadata: Metadata, vocabulary: Vocabulary) -> Iterator[Problem]:
    rule = rule_name(metadata)
    if rule == FALLBACK:
        message = (
            "the file names no splitting rule (pre-tokenizer), so llama.cpp gives a text other token ids"
        )
        finding = Finding("splitting-rule-missing", "warning", message, None, KEYS.PRE, fix=REWRITE)
        yield Problem(Effect.MISREAD, finding)
    elif rule not in KNOWN_NAMES:
        yield limit("llama.cpp does not know this splitting rule", "A newer release may.", found=rule)
    if "eos" not in vocabulary.special:
        message = "the file names no EOS token, so llama.cpp ends an answer at token 11"
        yield limit(message, "Set eos_token in the original's tokenizer_config.json.", Effect.CAVEAT)


def _pieces(vocabulary: Vocabulary) -> Iterator[Problem]:
    if not {f"<0x{byte:02X}>" for byte in range(0x80, 0x100)}.issubset(vocabulary.tokens):
        message = "the vocabulary lacks byte tokens, so llama.cpp aborts on a character that is not in it"
        yield limit(message, None, Effect.CAVEAT)
