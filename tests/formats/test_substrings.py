import pytest

from weighbridge.formats.common.substrings import Substrings


@pytest.mark.parametrize("count", [0, 3, 3000])
def test_short_and_long_lists_match_as_the_in_operator_does(count):
    entries = [f"experts.{n}.up" for n in range(1, count + 1)]
    names = [
        f"{start}experts.{n}.up{end}" for start in ("", "a.") for n in (0, 2, 2999) for end in ("", "_b")
    ]
    assert list(map(Substrings(entries).match, names)) == [any(e in name for e in entries) for name in names]
