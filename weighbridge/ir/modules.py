"""The order of module names."""

import re

_NUMBER = re.compile(r"(\d{1,18})")


def natural_key(name: str) -> str:
    """Sorts `layers.2` before `layers.10`."""
    return _NUMBER.sub(lambda number: number[0].zfill(18), name) + "\0" + name
