"""Which paths a conversion may write to, and what `--overwrite` may delete."""

import os
from collections.abc import Iterable
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage import inventory


def check_destination(destination: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse a destination that cannot be renamed into place, or only at the cost of other files."""
    try:
        target = Path(os.path.realpath(destination))
        objection = _overlap(target, inputs) or _fixed_in_place(target) or _in_use(target, overwrite)
    except OSError as error:
        objection = f"cannot write there: {error.strerror}"
    if objection:
        raise WeighbridgeError(f"{destination}: {objection}")


def check_room_for(reports: Iterable[Path], destination: Path, is_file: bool) -> None:
    """Refuse a report whose place the conversion is about to take."""
    target = Path(os.path.realpath(destination))
    for path in reports:
        if target.is_relative_to(path.resolve()) or (is_file and path.resolve().is_relative_to(target)):
            raise WeighbridgeError(f"{path}: cannot be written, since {destination} takes its place")


def _overlap(target: Path, inputs: Iterable[Path]) -> str | None:
    for path in inputs:
        for spelling in (path.resolve(), path.parent.resolve() / path.name):
            if target.is_relative_to(spelling):
                place = "is the source" if target == spelling else f"is inside the source {path}"
                return f"the destination {place}. Choose a path outside it."
            if spelling.is_relative_to(target):
                return f"the destination contains the source {path}. Choose another."
    return None


def _fixed_in_place(target: Path) -> str | None:
    if os.path.ismount(target):
        what = "is a mount point"
    elif Path.cwd().is_relative_to(target):
        what = "holds the working directory"
    else:
        return None
    return f"the output is renamed into place, and this folder {what}. Name a new folder inside it."


def _in_use(target: Path, overwrite: bool) -> str | None:
    if not os.path.lexists(target):
        return None
    if target.is_file():
        is_checkpoint = target.suffix.lower() in inventory.TORCH_SUFFIXES or inventory.is_gguf(target.name)
    else:
        names = {entry.name.lower() for entry in target.iterdir()}
        if not names:
            return None
        if ".git" in names:
            return (
                "the destination already exists, and replacing it would delete a Git repository. "
                "Convert to a new folder, and move the files in."
            )
        has_weights = any(name.endswith((".safetensors", *inventory.TORCH_SUFFIXES)) for name in names)
        is_checkpoint = inventory.PROVENANCE in names or (inventory.CONFIG in names and has_weights)
    if not is_checkpoint:
        return "the destination already exists, and --overwrite replaces only a checkpoint. Choose another."
    return None if overwrite else "the destination already exists. Pass --overwrite to replace it."
