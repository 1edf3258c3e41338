"""Deciding how much must be loaded to compare two tokenizers."""

import json
import re
from collections.abc import Iterator

from weighbridge.formats.common.tokenizer_files import FAST, SETTINGS, TokenizerFiles
from weighbridge.ir.findings import Finding
from weighbridge.verifiers.tokenizers.files import RESTORE, fixed_length
from weighbridge.verifiers.tokenizers.templates import compare_templates, template_lost

# Only slow tokenizers read these where there is a `tokenizer.json`.
_TEXT_SUFFIXES = (".txt", "vocab.json")
# No tokenizer's code turns text into other ids because of these.
_NOT_FOR_ENCODING = (
    "chat_template",
    "name_or_path",
    "is_local",
    "padding_side",
    "pad_token",
    "processor_class",
)


def compare_tokenizers(found: TokenizerFiles, wanted: TokenizerFiles) -> list[Finding]:
    """How a tokenizer and its chat templates differ from the reference's, in what they do.

    Files that are the same are never loaded, and no code of either checkpoint is run.
    """
    if not (found.is_at_hand and wanted.is_at_hand):
        is_lost = wanted.settings.get("chat_template") and not found.has_template
        return [template_lost(SETTINGS)] if is_lost and found.settings else []
    tokens = [side.stated_tokens() for side in (found, wanted)]
    findings = []
    has_both = all(side.vocabularies or side.rebuilt for side in (found, wanted))
    if has_both and found.rebuilt != wanted.rebuilt:
        from weighbridge.verifiers.tokenizers.rebuilt import compare_rebuilt

        findings += compare_rebuilt(found, wanted)
    elif wanted.vocabularies and not found.vocabularies:
        message = "the reference has a tokenizer, and the checkpoint has none"
        findings.append(Finding("side-file-lost", "error", message, wanted.vocabularies[0], fix=RESTORE))
    elif wanted.vocabularies and ((differing := _differing(found, wanted)) or found.config != wanted.config):
        from weighbridge.verifiers.tokenizers.behaviour import compare_loaded

        loaded = compare_loaded(found, wanted, differing)
        findings += [*loaded.findings, *_gained_lengths(found, wanted)]
        tokens = loaded.special_tokens or tokens
        if not loaded.has_reference or wanted.has_own_code:
            findings += _compare_unloaded(found, wanted, differing, loaded.has_reference)
        else:
            findings += _compare_spare_vocabularies(found, wanted, differing)
    return [*findings, *compare_templates(found, wanted, *tokens)]


def _differing(found: TokenizerFiles, wanted: TokenizerFiles) -> list[str]:
    names = {*found.without_templates, *wanted.without_templates}
    return sorted(name for name in names if not found.shares(name, wanted))


def _gained_lengths(found: TokenizerFiles, wanted: TokenizerFiles) -> Iterator[Finding]:
    for kind, length in sorted(found.fixed_lengths().items() - wanted.fixed_lengths().items()):
        yield fixed_length(kind, length, "error")


def _compare_spare_vocabularies(
    found: TokenizerFiles, wanted: TokenizerFiles, differing: list[str]
) -> Iterator[Finding]:
    """transformers prefers `tokenizer.json`. llama.cpp's converter and Mistral's library do not."""
    message = "some loaders read this vocabulary in place of tokenizer.json, and it is not the reference's"
    for name in differing if FAST in found.files else ():
        if name != FAST and name in found.vocabularies and name in wanted.vocabularies:
            if not name.endswith(_TEXT_SUFFIXES):
                yield Finding("tokenizer-differs", "error", message, name, fix=RESTORE)
            elif found.read(name).split() != wanted.read(name).split():
                yield Finding("tokenizer-differs", "warning", message, name, fix=RESTORE)


def _compare_unloaded(
    found: TokenizerFiles, wanted: TokenizerFiles, differing: list[str], has_stand_in: bool
) -> Iterator[Finding]:
    """Where the real tokenizer cannot be run, whatever it may read must be unchanged."""
    reason = (
        "needs the checkpoint's own code"
        if wanted.has_own_code
        else "cannot be loaded here (is sentencepiece installed?)"
    )
    message = f"this differs from the reference's, whose tokenizer {reason}, so the effect is unknown"
    fix = f"{RESTORE} If the change was meant, waive this code in the gate's policy."
    for name in differing:
        is_compared = has_stand_in and (name == FAST or name not in wanted.vocabularies)
        if name != SETTINGS and not is_compared and (name in wanted.files or name in found.vocabularies):
            yield Finding("tokenizer-uncompared", "error", message, name, fix=fix)
    ours, theirs = (side.settings | side.stated_tokens() for side in (found, wanted))
    for key, value in theirs.items():
        is_compared = has_stand_in and key in ("added_tokens_decoder", "additional_special_tokens")
        if (
            _spelled_out(ours.get(key)) != _spelled_out(value)
            and not is_compared
            and key not in _NOT_FOR_ENCODING
        ):
            values = repr(value)[:80], repr(ours.get(key))[:80]
            yield Finding("tokenizer-uncompared", "error", message, SETTINGS, key, *values, fix)


def _spelled_out(setting: object) -> str:
    """Saving drops empty settings, and may put a repository before the class in `auto_map`."""
    return "" if setting in (None, [], {}) else re.sub(r'"[^"]*--', '"', json.dumps(setting, sort_keys=True))
