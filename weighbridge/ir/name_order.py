"""The order of module names, and which of them are alike."""

import re

from weighbridge.ir.remembered import remembered

_NUMBER = re.compile(r"\d{1,18}")
_BLOCK = re.compile(r".*?\.\d+\.")
_INDEX = re.compile(r"\.(\d+)(?=\.|$)", re.ASCII)


def natural_key(name: str) -> str:
    """Sorts `layers.2` before `layers.10`."""
    return f"{'.'.join(map(_padded, name.split('.')))}\0{name}"


@remembered
def _padded(word: str) -> str:
    return _NUMBER.sub(lambda number: number[0].zfill(18), word)


def first_of_its_kind(module: str) -> str:
    """The name with each index set to 0. Modules that share it are built alike."""
    return _INDEX.sub(".0", module)


def template(name: str) -> str:
    """`layers.#.mlp.up_proj` for `layers.3.mlp.up_proj`."""
    return _INDEX.sub(".#", name)


def block_of(name: str) -> str | None:
    """`model.layers.3.` for everything in that block."""
    match = _BLOCK.match(name)
    return match[0] if match else None


def indices_of(module: str) -> list[str]:
    return _INDEX.findall(module)


def around_indices(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """(`model.layers`, `.mlp`) and (`3`,) for `model.layers.3.mlp`."""
    parts = _INDEX.split(name)
    return tuple(parts[::2]), tuple(parts[1::2])
