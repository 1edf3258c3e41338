"""Whether a runtime that has a tokenizer of its own gives the model's token ids."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from weighbridge.formats.common.tokenizer_files import FAST
from weighbridge.inference.tokenizer import find_tokenizer, tokenizer_folder
from weighbridge.ir.findings import Finding
from weighbridge.storage.text import read_text
from weighbridge.verifiers.job import Job
from weighbridge.verifiers.model.text import BUILT_IN_TEXT
from weighbridge.verifiers.tokenizers.excerpts import first_difference
from weighbridge.verifiers.tokenizers.library import library_errors
from weighbridge.verifiers.tokenizers.probes import LATIN

_MOST_CHARACTERS = 1 << 15
_MOST_SPECIAL = 64


class TokenIds:
    """The `texts` for the runtime, and their ids by the reference's tokenizer, or else the checkpoint's."""

    def __init__(self, job: Job, vocabulary_size: int) -> None:
        self.texts: list[str] = []
        self._accepted: list[list[list[int]]] = []
        models = [model for model in (job.reference, job.checkpoint) if model and tokenizer_folder(model)]
        self._is_comparable = not vocabulary_size or bool(models)
        if not vocabulary_size or not models:
            return
        tokenizer = find_tokenizer(models[0])
        assert tokenizer is not None
        self._whose = "the reference's" if models[0] is job.reference else "the checkpoint's"
        given = read_text(Path(job.options.text or BUILT_IN_TEXT).expanduser())[:_MOST_CHARACTERS]
        # The audit tells where GGUF cannot hold a tokenizer: accents that are not composed, a leading space.
        texts = [unicodedata.normalize("NFC", text).lstrip() for text in (given, *LATIN)]
        # llama.cpp aborts on a character that a vocabulary without byte tokens lacks.
        unknown = {
            ord(character): None
            for character in set("".join(texts))
            if tokenizer.unk_token_id in tokenizer(character, add_special_tokens=False)["input_ids"]
        }
        numbered = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        special = [token for token, number in numbered if number < vocabulary_size]
        self.texts = [*(text.translate(unknown).lstrip() for text in texts), *special[:_MOST_SPECIAL]]
        self._accepted.append(tokenizer(self.texts, verbose=False)["input_ids"])
        # Some classes of transformers replace the stored pipeline, and llama.cpp follows that one.
        if path := models[0].side_files.get(FAST):
            with library_errors():
                stored = Tokenizer.from_str(read_text(path))
            self._accepted.append([encoding.ids for encoding in stored.encode_batch(self.texts)])

    @property
    def count(self) -> int:
        return sum(map(len, self._accepted[0])) if self._accepted else 0

    def findings(self, runtime: str, found: Sequence[list[int]]) -> Iterator[Finding]:
        if not self._is_comparable:
            message = f"there is no tokenizer to compare {runtime}'s token ids with"
            yield Finding("tokenizer-uncompared", "error", message, fix="Name the original with --against.")
        for text, ids, *accepted in zip(self.texts, found, *self._accepted, strict=True):
            if ids not in accepted:
                expected, value = first_difference(accepted[0], ids)
                message = f"{runtime} gives a text other token ids than {self._whose} tokenizer"
                fix = "`weighbridge audit --against ORIGINAL` may name the cause, such as the splitting rule."
                shown = f"{expected} for {repr(text)[:60]}"
                yield Finding("tokenizer-differs", "error", message, None, None, shown, value, fix)
                return
