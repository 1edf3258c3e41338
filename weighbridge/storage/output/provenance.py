"""`weighbridge.json`: what a checkpoint was converted from, and how faithfully."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.storage.inventory import PROVENANCE
from weighbridge.storage.text import json_bytes, read_json

SCHEMA_VERSION: Literal[1] = 1


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Holds no timestamp or local path, so that the same conversion gives the same bytes."""

    schema_version: Literal[1] = SCHEMA_VERSION
    tool_version: str
    source_format: str
    source_hub_id: str | None = None
    source_commit: str | None = None
    target_format: str
    scheme: str | None = None
    fidelity: Literal["exact", "rounded", "lossy"]
    # Files and tensors of the source that are not in the output, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # For a scale stored as a reciprocal that does not invert exactly: the float32 number it came from.
    # Keys are `<module>.weight` for a global scale, and `<module>.input` for an activation scale.
    reciprocal_originals: dict[str, float] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return json_bytes(asdict(self))


def read_reciprocal_originals(path: Path) -> dict[str, float]:
    document = read_json(path)
    version = document.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise UnsupportedError(f"{path}: schema version {version} needs a newer Weighbridge")
    originals = document.get("reciprocal_originals", {})
    if (
        version != SCHEMA_VERSION
        or not isinstance(originals, dict)
        or not all(isinstance(value, float) for value in originals.values())
    ):
        fix = "Delete the file: the model does not depend on it."
        raise damaged("provenance-invalid", "this is not a Weighbridge provenance file", file=path, fix=fix)
    return originals


def read_left_out(folder: Path) -> dict[str, str]:
    """What the conversion that wrote a folder names as left out."""
    with suppress(CheckpointError):  # the format's reader reports a damaged file
        path = folder / PROVENANCE
        if path.is_file() and isinstance(left_out := read_json(path).get("left_out"), dict):
            return left_out
    return {}
