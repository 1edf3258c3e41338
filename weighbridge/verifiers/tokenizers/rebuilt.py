"""Comparing a tokenizer that was rebuilt from GGUF metadata with one that was not.

GGUF holds less than a tokenizer's files do. So both sides are cut down to what it can hold, and run as
llama.cpp would run them. What the original does beyond that is told, and is no fault of the file.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from gguf import TokenType
from tokenizers import Tokenizer

from weighbridge.formats.common.tokenizer_files import FAST, TokenizerFiles
from weighbridge.formats.gguf.tokenizer.from_files import read_vocabulary
from weighbridge.formats.gguf.tokenizer.splitting import RULES, name_of, splitting_of_class
from weighbridge.formats.gguf.tokenizer.to_files import fast_tokenizer
from weighbridge.formats.gguf.tokenizer.vocabulary import BYTE_LEVEL, KEYS, SPACE, Vocabulary
from weighbridge.ir.findings import CheckpointError, Finding, Severity, UnsupportedError
from weighbridge.verifiers.tokenizers import probes
from weighbridge.verifiers.tokenizers.excerpts import first_difference
from weighbridge.verifiers.tokenizers.library import TokenizerError, library_errors

_BATCH = 8192
_AGAIN = "Convert the model again from the reference."


def compare_rebuilt(found: TokenizerFiles, wanted: TokenizerFiles) -> list[Finding]:
    for side in (found, wanted):
        if side.rebuilt and FAST not in side.files:
            message = "the file names a splitting rule, or a kind of tokenizer, that we cannot run"
            named = f"{side.rebuilt.get('splitting_rule')} ({side.rebuilt.get('model')})"
            fix = "`verify --checks serve --runtime llama.cpp` compares llama.cpp's own token ids."
            return [Finding("tokenizer-uncompared", "error", message, None, KEYS.PRE, None, named, fix)]
    try:
        return list(_Comparison(found, wanted).findings())
    except CheckpointError as error:
        return [error.finding]
    except (UnsupportedError, TokenizerError) as error:
        message = "the two tokenizers cannot both be run as llama.cpp would run them"
        return [Finding("tokenizer-uncompared", "error", message, found=str(error))]


class _Comparison:
    def __init__(self, found: TokenizerFiles, wanted: TokenizerFiles) -> None:
        self.found, self.wanted = found, wanted
        self.theirs, self.ours = read_vocabulary(wanted), read_vocabulary(found)

    def findings(self) -> Iterator[Finding]:
        ours, theirs = self.ours, self.theirs
        if ours.kind != theirs.kind:
            yield _differs("the tokenizer is of another kind", KEYS.MODEL, theirs.kind, ours.kind)
        elif moved := self._moved():
            yield moved
        else:
            yield from self._special_tokens()
            yield from self._leading_space()
            yield from self._texts()
        losses = [*ours.losses, *theirs.losses]
        if ours.stripping != theirs.stripping and (ours.strips_like_phi3 or theirs.strips_like_phi3):
            message = "only one of the two tokenizers drops the spaces after added tokens"
            yield _differs(message, "general.name", bool(theirs.stripping), bool(ours.stripping), "warning")
        if losses:
            message = "GGUF cannot hold all that the original tokenizer does, so some texts may get other ids"
            yield Finding("tokenizer-approximated", "info", message, found="; ".join(losses))

    def _moved(self) -> Finding | None:
        """An added token beyond the embedding's rows is of no use, and converters leave it out."""
        ours, rows = self.ours.tokens, self.found.rebuilt.get("tokens")
        moved = [
            number
            for number, (token, kind) in enumerate(zip(self.theirs.tokens, self.theirs.types, strict=True))
            if kind != TokenType.UNUSED
            and ours[number : number + 1] != [token]
            and not (isinstance(rows, int) and number >= rows and kind != TokenType.NORMAL)
        ]
        if not moved:
            return None
        first = moved[0]
        shown = f"{self.theirs.tokens[first]!r} at {first}", repr(ours[first]) if first < len(ours) else None
        finding = _differs("tokens of the reference are missing, or have other ids", KEYS.LIST, *shown)
        return replace(finding, count=len(moved))

    def _special_tokens(self) -> Iterator[Finding]:
        ours, theirs = self.ours, self.theirs
        for role, key in (("bos", KEYS.BOS_ID), ("eos", KEYS.EOS_ID), ("unk", KEYS.UNK_ID)):
            found, wanted = ours.special.get(role), theirs.special.get(role)
            # A byte-level tokenizer never gives its unknown token.
            if wanted not in (None, found) and not (role == "unk" and ours.kind == BYTE_LEVEL):
                both_stop = role == "eos" and not ours.adds_eos and {found, wanted} <= {*ours.stops_by_name()}
                severity: Severity = "warning" if both_stop else "error"
                yield _differs(f"{role}_token is not the reference's", key, wanted, found, severity)
        for name, key, adds, should_add in (
            ("add_bos_token", KEYS.ADD_BOS, ours.adds_bos, theirs.adds_bos),
            ("add_eos_token", KEYS.ADD_EOS, ours.adds_eos, theirs.adds_eos),
        ):
            if adds != should_add:
                # The reference's two files disagree. llama.cpp's converter follows its settings.
                severity = "warning" if self.wanted.settings.get(name) is adds else "error"
                yield _differs("other special tokens are put around a text", key, should_add, adds, severity)

    def _leading_space(self) -> Iterator[Finding]:
        found, wanted = self.ours.adds_space, self.theirs.adds_space
        if found != wanted:
            # Gemma was trained without one, and llama.cpp's converter overrules a tokenizer that adds it.
            is_gemma = str(self.wanted.config.get("model_type")).startswith("gemma")
            message = "only one of the two tokenizers puts a space before a text"
            yield _differs(
                message, KEYS.ADD_PREFIX, wanted, found, "warning" if is_gemma and wanted else "error"
            )

    def _texts(self) -> Iterator[Finding]:
        ours, theirs = self.ours, self.theirs
        if ours.kind == BYTE_LEVEL and not (ours.splitting and theirs.splitting):
            raise UnsupportedError("a splitting rule does more than cut the text at patterns")
        if ours.splitting not in (theirs.splitting, RULES.get(name_of(theirs.splitting) or "")):
            finding = self._other_splitting()
            if finding:
                yield finding
            if finding and finding.severity == "error":
                return
        # The other differences have been told.
        told = {name: getattr(theirs, name) for name in ("splitting", "adds_space", "stripping")}
        ours, theirs = _with_runs_of(replace(ours, **told), theirs), _with_runs_of(theirs, ours)
        shared = min(len(ours.tokens), len(theirs.tokens))
        added = [{n: token for n, token in side.added.items() if n < shared} for side in (ours, theirs)]
        if ours.kind == BYTE_LEVEL:
            key, is_same = KEYS.MERGES, ours.merges == theirs.merges
        else:
            key, is_same = KEYS.SCORES, _by_score(ours) == _by_score(theirs)
        if (not is_same or added[0] != added[1]) and (example := _example(ours, theirs)):
            yield _differs("a text gets other token ids", KEYS.TOKEN_TYPE if is_same else key, *example)

    def _other_splitting(self) -> Finding | None:
        ours, theirs = self.ours, self.theirs
        example = _example(replace(theirs, splitting=ours.splitting), theirs)
        if example is None:
            return None
        found = self.found.rebuilt.get("splitting_rule") or name_of(ours.splitting) or "another rule"
        wanted = self.wanted.rebuilt.get("splitting_rule") or name_of(theirs.splitting) or "another rule"
        message = "the splitting rule (pre-tokenizer) is not the reference's, so a text gets other token ids"
        # transformers runs the reference by its class's rule, and saves that in the copies that it makes.
        severity: Severity = (
            "warning" if ours.splitting == splitting_of_class(self.wanted.settings) else "error"
        )
        return _differs(message, KEYS.PRE, f"{wanted}: {example[0]}", f"{found}: {example[1]}", severity)


def _with_runs_of(vocabulary: Vocabulary, other: Vocabulary) -> Vocabulary:
    """SentencePiece takes Gemma's runs of spaces whole, and `tokenizer.json` merges them. Both are right."""
    runs = {
        number
        for number, token in other.added.items()
        if not token.strip(SPACE) and other.types[number] == TokenType.USER_DEFINED
    }
    if not runs or vocabulary.adds_space:
        return vocabulary
    types = [other.types[number] if number in runs else kind for number, kind in enumerate(vocabulary.types)]
    return replace(vocabulary, types=types)


def _by_score(vocabulary: Vocabulary) -> list[str]:
    """The pieces in the order in which they are merged."""
    rows = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    scores = {token: score for token, kind, score in rows if kind == TokenType.NORMAL and len(token) > 1}
    return sorted(scores, key=lambda token: -scores[token])


def _example(ours: Vocabulary, theirs: Vocabulary) -> tuple[str, str] | None:
    """The reference's ids and ours, for the first text that the two encode differently."""
    with library_errors():
        found, wanted = (Tokenizer.from_str(fast_tokenizer(side)) for side in (ours, theirs))
        added = [token for number, token in theirs.added.items() if number < len(ours.tokens)]
        added += [token for number, token in ours.added.items() if wanted.id_to_token(number) == token]
        texts = chain(probes.VARIED, probes.around_tokens(added), _sweep(wanted, ours, theirs))
        while batch := list(islice(texts, _BATCH)):
            encoded = (side.encode_batch_fast(batch, add_special_tokens=False) for side in (wanted, found))
            for text, first, second in zip(batch, *encoded, strict=True):
                if first.ids != second.ids:
                    expected, value = first_difference(first.ids, second.ids)
                    return f"{expected} for {repr(text)[:60]}", value
    return None


def _sweep(tokenizer: Tokenizer, ours: Vocabulary, theirs: Vocabulary) -> Iterator[str]:
    words = tokenizer.decode_batch([[number] for number in range(len(theirs.tokens))])
    merges = ({"merges": [merge.split(" ") for merge in side.merges]} for side in (ours, theirs))
    suspects = [tokenizer.decoder.decode([token]) for token in probes.suspect_tokens(*merges)]
    yield from probes.whole_vocabulary([word for word in words if word], suspects)


def _differs(message: str, key: str, wanted: object, found: object, severity: Severity = "error") -> Finding:
    return Finding("tokenizer-differs", severity, message, None, key, str(wanted), str(found), _AGAIN)
