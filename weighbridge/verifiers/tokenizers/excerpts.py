"""Showing where two long texts, or two lists of ids, part."""

from collections.abc import Sequence


def first_difference(wanted: Sequence[object], found: Sequence[object]) -> tuple[str, str]:
    width = 60 if isinstance(wanted, str) else 8
    pairs = enumerate(zip(wanted, found, strict=False))
    place = next((index for index, (a, b) in pairs if a != b), min(len(wanted), len(found)))
    start = max(0, place - width // 4)
    opening = "..." if start else ""
    return opening + repr(wanted[start : start + width]), opening + repr(found[start : start + width])
