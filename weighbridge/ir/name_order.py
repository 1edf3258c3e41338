"""The order of module names, and which of them are alike."""

import re

_NUMBER = re.compile(r"(\d{1,18})")
_BLOCK = re.compile(r".*?\.\d+\.")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def natural_key(name: str) -> str:
    """Sorts `layers.2` before `layers.10`."""
    return _NUMBER.sub(lambda number: number[0].zfill(18), name) + "\0" + name


def first_of_its_kind(module: str) -> str:
    """The name with each index set to 0. Modules that share it are built alike."""
    return _INDEX.sub("0", module)


def block_of(name: str) -> str | None:
    """`model.layers.3.` for everything in that block."""
    match = _BLOCK.match(name)
    return match[0] if match else None


def indices_of(module: str) -> list[str]:
    return _INDEX.findall(module)
