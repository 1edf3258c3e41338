"""Texts on which two tokenizers that differ will show it."""

import random
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice, product, zip_longest
from typing import Any

from weighbridge.ir.checkpoint import Json

LATIN = (
    "Hello, world! The quick brown fox jumps over the lazy dog.",
    " A space leads, and two trail.  ",
    "I'm sure they'll say it's Bob's; WE'VE said DON'T, and you'd know it\u2019s so.",
    "Runs   of    spaces,\ttabs\t\tand\nlines\n\n\nwith\r\nother ends \n \n        indented\n",
    "7 42 365 2048 65536 1234567890 3.14159 -0.5e-10 1,000,000 2024-02-29 12:30 x1y22z333 $5 50%",
    'def f(x):\n    return {"key": x[0] ** 2} // <a href="https://example.org/?q=1&r=2">#tag</a> @you',
    "camelCase PascalCase snake_case kebab-case SCREAMING_CASE e.g. U.S.A. wait... what?! (so) [it] ---",
    "Ça, c'est naïve: Größe, İstanbul, niño, Tiếng Việt, e\u0301 \ufb01 \uff21 \u00bd \u2167 \u00a0\u3000.",
)
VARIED = (
    "",
    "a",
    *LATIN,
    "中文和日本語のテキスト、한국어 문장。 Привет, мир! Γειά σου. مرحبا بالعالم שלום नमस्ते สวัสดี",  # noqa: RUF001
    "🙂 👩\u200d👩\u200d👧 🇫🇷 ∑ → \u2581 Ġ ## \x00\x07\x7f \u200b\u00ad\ufeff\ufffd \U0010fffd",
    *("ab" * length for length in (12, 40, 60, 120)),
)
_CHUNK = 64
_MOST_SUSPECTS = 60
_NEIGHBOURS = 200


def around_tokens(tokens: Sequence[str]) -> Iterator[str]:
    """Added tokens may strip the spaces beside them, match whole words only, or match after normalizing."""
    for token in tokens:
        yield from (token, f"a{token}b", f"a {token} b", f"\n{token}\n{token}", f"{token.swapcase()} a")


def whole_vocabulary(words: Sequence[str], suspects: Sequence[str]) -> Iterator[str]:
    """Every token alone, as a word among others and glued to others; then every character."""
    yield from words
    shuffled = random.Random(0).sample(words, len(words))
    for start in range(0, len(shuffled), _CHUNK):
        chunk = shuffled[start : start + _CHUNK]
        yield from (" ".join(word.strip() or word for word in chunk), "".join(chunk))
    characters = [
        character
        for character in map(chr, range(0x20000))
        if unicodedata.category(character) not in ("Cn", "Co", "Cs")
    ]
    for start in range(0, len(characters), _CHUNK):
        yield " ".join(characters[start : start + _CHUNK])
    # The order of two merges, or a score, decides only where tokens overlap.
    for first, second in product(suspects, [*suspects, *shuffled[:_NEIGHBOURS]]):
        yield from (first + second, second + first)


def suspect_tokens(found: Json, wanted: Json) -> list[str]:
    """The tokens of the first merges or scores that differ between two serialized models."""
    tokens: dict[str, None] = {}
    for key in ("merges", "vocab"):
        rows: list[Any] = [
            model[key] if isinstance(model.get(key), list) else [] for model in (found, wanted)
        ]
        # A lost row shifts all later ones, so those that one side lacks come first.
        ours, theirs = ([tuple(row) for row in side] for side in rows)
        lone = sorted(set(ours) ^ set(theirs), key=str)
        moved = (row for pair in zip_longest(ours, theirs) if pair[0] != pair[1] for row in pair if row)
        for row in (*lone[:_MOST_SUSPECTS], *islice(moved, _MOST_SUSPECTS)):
            tokens |= dict.fromkeys(_parts(row))
    return list(tokens)[:_MOST_SUSPECTS]


def _parts(row: tuple[Any, ...]) -> list[str]:
    parts = [part for part in row if isinstance(part, str)]
    return ["".join(parts), *parts]
