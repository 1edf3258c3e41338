"""Patterns that differ only in numbers are looked up in a table. It must answer as `re.match` does."""

import random
import re

import pytest

from weighbridge.formats.common.matching import Patterns

WORDS = ["a", "b_c", "1", "2", "12", "01", "x1", "\u0663", "a-b"]
PIECES = [*map(re.escape, WORDS), r"\d+", r"\d+", "(?:1|12)", "(?:2|01|2)", "(?:a|1)", ".*", r"x\d+", "a.1"]


@pytest.mark.parametrize("seed", range(5))
def test_the_first_match_is_that_of_the_standard_library(seed):
    draw, matched = random.Random(seed), 0
    for _ in range(20):
        patterns = [
            draw.choice(["", "^"])
            + r"\.".join(draw.choices(PIECES, k=draw.randint(2, 3)))
            + draw.choice(["$", "$", "$", ""])
            for _ in range(30)
        ]
        table = Patterns(patterns, "config.json")
        for _ in range(100):
            name = ".".join(draw.choices(WORDS, k=draw.randint(1, 3)))
            wanted = next((index for index, each in enumerate(patterns) if re.match(each, name)), None)
            assert table.first(name) == wanted, (name, patterns)
            matched += wanted is not None
    assert matched > 100
