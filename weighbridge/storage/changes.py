"""Noticing that a checkpoint's files changed while they were in use."""

from collections.abc import Iterable
from pathlib import Path

from weighbridge.ir.checkpoint import Origin
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage import inventory


class Watch:
    """Files are hashed after the checks, so the hashes vouch for them only if nothing changed in between."""

    def __init__(self, origins: Iterable[Origin]) -> None:
        self._stamps = {origin.root: _stamps(origin.root) for origin in origins}

    def confirm(self) -> None:
        for root, before in self._stamps.items():
            if changed := sorted(str(path) for path, _ in before ^ _stamps(root)):
                raise WeighbridgeError(
                    f"{changed[0]} changed while it was being checked. Run again once nothing writes to it."
                )


def _stamps(root: Path) -> set[tuple[Path, tuple[int, int]]]:
    """Logs and the like may grow beside the files that make the model."""
    names = inventory.list_files(root) if root.is_dir() else []
    paths = [root / name for name in names if inventory.shapes_the_model(name)] or [root]
    stats = ((path, path.stat()) for path in paths if path.is_file())
    return {(path, (stat.st_size, stat.st_mtime_ns)) for path, stat in stats}
