"""Comparing two loaded tokenizers by the ids and the text that they give."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from weighbridge.formats.common.tokenizer_files import FAST, TokenizerFiles
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, Severity
from weighbridge.runtimes.transformers.worker import silenced
from weighbridge.verifiers.tokenizers import probes
from weighbridge.verifiers.tokenizers.excerpts import first_difference
from weighbridge.verifiers.tokenizers.files import RESTORE
from weighbridge.verifiers.tokenizers.library import TokenizerError, library_errors
from weighbridge.verifiers.tokenizers.loading import as_loadable, loaded

_BATCH = 8192
# transformers writes 1e30 for a tokenizer without a limit.
_UNLIMITED = 10**18


@dataclass(slots=True)
class Loaded:
    has_reference: bool = True
    findings: list[Finding] = field(default_factory=list)
    # What each side's chat template is given, if both sides load.
    special_tokens: list[Json] = field(default_factory=list)


def compare_loaded(found: TokenizerFiles, wanted: TokenizerFiles, differing: list[str]) -> Loaded:
    """`differing` names the files that may be the cause."""
    file = ", ".join(differing) or "config.json"
    with silenced(), ExitStack() as stack:
        try:
            theirs = stack.enter_context(loaded(wanted))
            with library_errors():
                _encode(theirs, probes.VARIED)
        except TokenizerError:
            return Loaded(has_reference=False)
        if not _has_vocabulary(theirs):
            return Loaded(has_reference=False)
        try:
            ours = stack.enter_context(loaded(found))
            with library_errors():
                findings = list(_Comparison(ours, theirs, file).findings())
        except TokenizerError as error:
            message = "transformers can use the reference's tokenizer, and cannot use this one"
            failure = Finding("tokenizer-differs", "error", message, file, None, None, str(error), RESTORE)
            return Loaded(findings=[failure])
        if FAST in differing and FAST in found.files and not any(f.severity == "error" for f in findings):
            findings += _compare_as_stored(found, wanted, theirs)
        return Loaded(True, findings, [dict(side.special_tokens_map) for side in (ours, theirs)])


def _has_vocabulary(tokenizer: Any) -> bool:
    """A class that finds none of its own files makes do with a few special tokens."""
    return len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) > 1


class _Comparison:
    def __init__(self, ours: Any, theirs: Any, file: str) -> None:
        self.ours, self.theirs, self.file = ours, theirs, file

    def findings(self) -> Iterator[Finding]:
        yield from self._special_tokens()
        yield from self._limits()
        vocabulary, own = self.theirs.get_vocab(), self.ours.get_vocab()
        by_id = sorted(vocabulary, key=vocabulary.get)
        if moved := [token for token in by_id if own.get(token) != vocabulary[token]]:
            message = "tokens of the reference are missing, or have other ids"
            first = moved[0]
            yield self._differs(
                message, f"{vocabulary[first]} for {first!r}", own.get(first), count=len(moved)
            )
            return
        yield from self._gained(sorted(own.keys() - vocabulary.keys(), key=own.get))
        # One example is enough: a fault in the ids makes the later comparisons fail too.
        yield from islice(self._texts(sorted(vocabulary.values())), 1)

    def _gained(self, tokens: list[str]) -> Iterator[Finding]:
        """Quantizers add special tokens, as for padding. Any other cuts up ordinary texts in a new way."""
        ids = [[number] for number in self.ours.convert_tokens_to_ids(tokens)]
        if example := next(self._encodings(_decode(self.ours, ids, skip_special_tokens=True)), None):
            yield example
        elif tokens:
            message = "the tokenizer has tokens that the reference lacks"
            yield self._differs(message, None, repr(tokens[0]), "warning", len(tokens))

    def _special_tokens(self) -> Iterator[Finding]:
        ours, theirs = self.ours.special_tokens_map, self.theirs.special_tokens_map
        for role, token in theirs.items():
            if isinstance(token, str) and ours.get(role) != token:
                # Quantizers choose a padding token for their batches, and an attention mask hides it.
                severity: Severity = "warning" if role == "pad_token" else "error"
                yield self._differs(
                    f"{role} is not the reference's", repr(token), repr(ours.get(role)), severity
                )

    def _limits(self) -> Iterator[Finding]:
        found, wanted = (min(side.model_max_length, _UNLIMITED) for side in (self.ours, self.theirs))
        if found != wanted:
            before, now = ("no limit" if limit == _UNLIMITED else limit for limit in (wanted, found))
            yield self._differs("model_max_length truncates texts at another length", before, now)
        if self.ours.truncation_side != self.theirs.truncation_side:
            sides = self.theirs.truncation_side, self.ours.truncation_side
            yield self._differs("truncation_side cuts off the other end of a long text", *sides)
        if self.ours.padding_side != self.theirs.padding_side:
            sides = self.theirs.padding_side, self.ours.padding_side
            yield self._differs("padding_side is not the reference's", *sides, "warning")

    def _texts(self, ids: list[int]) -> Iterator[Finding]:
        texts = [*probes.VARIED, *probes.around_tokens(sorted(self.theirs.get_added_vocab()))]
        yield from self._encodings(texts)
        message = "other special tokens are put around a text"
        yield from self._unequal(message, texts[1:3], lambda side, batch: side(batch)["input_ids"])
        message = "a pair of texts is joined in another way"
        yield from self._unequal(message, texts[1:3], _encode_pairs)
        yield from self._decodings(_encode(self.theirs, texts))
        models = [_serialized(side) for side in (self.ours, self.theirs)]
        if models[0] is not None and models[0] == models[1]:
            return
        yield from self._decodings([ids[start : start + 64] for start in range(0, len(ids), 64)])
        suspects = probes.suspect_tokens(*((model or {}).get("model", {}) for model in models))
        words = _decode(self.theirs, [[number] for number in ids])
        texts_of = (self.theirs.convert_tokens_to_string([token]) for token in suspects)
        yield from self._encodings(probes.whole_vocabulary(words, list(texts_of)))

    def _encodings(self, texts: Iterable[str]) -> Iterator[Finding]:
        return self._unequal("a text gets other token ids", texts, _encode)

    def _decodings(self, sequences: list[list[int]]) -> Iterator[Finding]:
        yield from self._unequal("token ids are decoded to another text", sequences, _decode)
        # Servers hide special tokens from the user, and parse others, such as `<think>`, in the text.
        added = {*self.theirs.get_added_vocab().values(), *self.ours.get_added_vocab().values()}
        new_padding = {self.ours.pad_token_id} - set(self.theirs.all_special_ids)
        yield from self._unequal(
            "a token is hidden from decoded text on one side only",
            [[number] for number in sorted(added - new_padding) if number < len(self.theirs)],
            lambda side, batch: _decode(side, batch, skip_special_tokens=True),
        )

    def _unequal(self, message: str, inputs: Iterable[Any], run: Any) -> Iterator[Finding]:
        remaining = iter(inputs)
        while batch := list(islice(remaining, _BATCH)):
            for given, found, wanted in zip(
                batch, run(self.ours, batch), run(self.theirs, batch), strict=True
            ):
                if found != wanted:
                    expected, value = first_difference(wanted, found)
                    yield self._differs(message, f"{expected} for {repr(given)[:60]}", value)

    def _differs(
        self, message: str, expected: object, found: object, severity: Severity = "error", count: int = 1
    ) -> Finding:
        shown = None if expected is None else str(expected)
        return Finding(
            "tokenizer-differs", severity, message, self.file, None, shown, str(found), RESTORE, count
        )


def _encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
    ids: list[list[int]] = tokenizer(list(texts), add_special_tokens=False, **only_ids)["input_ids"]
    return ids


def _encode_pairs(tokenizer: Any, texts: list[str]) -> list[list[tuple[int, int]]]:
    """A model that is given no token types takes them all for 0."""
    batch = tokenizer(texts, texts)
    types = batch.get("token_type_ids") or [[0] * len(ids) for ids in batch["input_ids"]]
    return [list(zip(*each, strict=True)) for each in zip(batch["input_ids"], types, strict=True)]


def _decode(tokenizer: Any, sequences: list[list[int]], skip_special_tokens: bool = False) -> list[str]:
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    return [tokenizer.decode(ids, **options) for ids in sequences]


def _serialized(tokenizer: Any) -> Json | None:
    """All that decides a fast tokenizer's output. Two that agree in it need no sweep."""
    if not tokenizer.is_fast:
        return None
    described: Json = json.loads(tokenizer.backend_tokenizer.to_str())
    return described | {"class": type(tokenizer).__name__}


def _compare_as_stored(found: TokenizerFiles, wanted: TokenizerFiles, theirs: Any) -> Iterator[Finding]:
    """Many classes of transformers 5 rebuild the pipeline. Other loaders take it from the file.

    Saving such a class writes its own pipeline, so either of the reference's two is right.
    """
    accepted = [theirs.backend_tokenizer] if theirs.is_fast else []
    if FAST in wanted.files:
        try:
            accepted.append(_as_stored(wanted))
        except TokenizerError:
            return
    texts = [*probes.VARIED, *probes.around_tokens(sorted(theirs.get_added_vocab()))]
    with suppress(TokenizerError), library_errors():
        ours = _round_trips(_as_stored(found), texts)
        if not accepted or any(ours == _round_trips(each, texts) for each in accepted):
            return
    message = (
        "loaders that run this file as it is stored get other ids or text, though AutoTokenizer does not"
    )
    yield Finding("tokenizer-differs", "error", message, FAST, fix=RESTORE)


def _as_stored(files: TokenizerFiles) -> Tokenizer:
    with library_errors():
        return Tokenizer.from_str(as_loadable(files, FAST).decode())


def _round_trips(tokenizer: Tokenizer, texts: list[str]) -> list[tuple[list[int], str]]:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    encodings = tokenizer.encode_batch(texts)
    return [(each.ids, tokenizer.decode(each.ids, skip_special_tokens=False)) for each in encodings]
