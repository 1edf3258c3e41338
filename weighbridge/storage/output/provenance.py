"""`weighbridge.json`: each conversion that a checkpoint has been through, and how faithful they were.

It holds no timestamp or local path, so that the same conversion gives the same bytes.
"""

import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.ir.scheme import Fidelity
from weighbridge.storage.hub.identity import repository_of
from weighbridge.storage.inventory import PROVENANCE, TORCH_SUFFIXES
from weighbridge.storage.source import Source
from weighbridge.storage.text import parse_json, read_json

# Keys may be added within a version: every release passes over those that it does not know.
SCHEMA_VERSION: Literal[1] = 1
GGUF_KEY = "weighbridge.provenance"

FidelityName = Literal["exact", "rounded", "lossy"]
_OF_THE_CHAIN = ("schema_version", "chain_fidelity", "earlier_steps", "reciprocal_originals")


@dataclass(frozen=True, kw_only=True)
class CalibrationRecord:
    """The digest is that of the text as UTF-8 with Unix line ends. `tokens` is the limit, if any."""

    text_sha256: str
    method: str
    tokens: int | None
    damping: float
    activation_quantile: float | None


@dataclass(frozen=True, kw_only=True)
class Step:
    """One conversion."""

    tool_version: str
    source_format: str
    source_hub_id: str | None = None
    source_commit: str | None = None
    target_format: str
    # The --scheme without a pattern.
    scheme: str | None = None
    fidelity: FidelityName
    # How many modules of the result have each scheme.
    schemes: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    calibration: CalibrationRecord | None = None
    # Whether something that left no readable record happened between the step before and this one.
    follows_gap: bool = False
    # Files and tensors of the source that are not in the output, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Provenance(Step):
    """The last conversion, and those before it."""

    schema_version: Literal[1] = SCHEMA_VERSION
    # Against the first step's source. None: a gap makes it unknown. Absent from the files of 0.1.0.
    chain_fidelity: FidelityName | None = None
    # The oldest first.
    earlier_steps: list[Step] = field(default_factory=list)
    # For a scale stored as a reciprocal that does not invert exactly: the float32 number it came from.
    # Keys are `<module>.weight` for a global scale, and `<module>.input` for an activation scale.
    reciprocal_originals: dict[str, float] = field(default_factory=dict)


def extended(record: Json | None, step: Step, reciprocal_originals: dict[str, float]) -> Json:
    """The earlier steps stay as they were written, with any key that someone added."""
    earlier, last = steps_of(record), asdict(step)
    return {
        "schema_version": SCHEMA_VERSION,
        "chain_fidelity": _chain_fidelity([*earlier, last]),
        **last,
        "earlier_steps": earlier,
        "reciprocal_originals": reciprocal_originals,
    }


def steps_of(record: Json | None) -> list[Json]:
    if not record:
        return []
    last = {key: value for key, value in record.items() if key not in _OF_THE_CHAIN}
    return [*record.get("earlier_steps", ()), last]


def _chain_fidelity(steps: list[Json]) -> str | None:
    worst = Fidelity.worst(*(Fidelity(step["fidelity"]) for step in steps))
    return None if worst is not Fidelity.LOSSY and any(s.get("follows_gap") for s in steps) else worst.value


def base_model(record: Json | None) -> str | None:
    """The earliest Hub repository that the checkpoint is known to be a conversion of."""
    found = None
    for step in steps_of(record):
        named = step.get("options", {}).get("model_id") or step.get("source_hub_id") or ""
        found = (None if step.get("follows_gap") else found) or repository_of(str(named))
    return found


def read_provenance(source: Source) -> Json | None:
    """The record in a checkpoint's folder, or inside its GGUF or `.pt` file, checked in full."""
    root, files = source.origin.root, source.origin.weight_files
    if (path := root / PROVENANCE).is_file():
        return _validated(read_json(path, holds_file_names=True), path)
    text = (source.metadata or {}).get(GGUF_KEY)
    if len(files) == 1 and files[0].suffix.lower() in TORCH_SUFFIXES:
        text = _archived(files[0])
    return (
        None if text is None else _validated(parse_json(str(text), files[0], holds_file_names=True), files[0])
    )


def _archived(path: Path) -> str | None:
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            name = next((name for name in archive.namelist() if name.partition("/")[2] == PROVENANCE), None)
            return name and archive.read(name).decode()
    except Exception as error:  # zipfile raises a dozen types on damaged input
        raise _invalid(path, str(error)) from error


def _validated(document: Json, file: Path) -> Json:
    from pydantic import TypeAdapter, ValidationError

    _check_version(document, file)
    try:
        TypeAdapter(Provenance).validate_python(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _invalid(file, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
    return document


def _check_version(document: Json, file: Path) -> None:
    version = document.get("schema_version")
    if type(version) is not int or version < 1:
        raise _invalid(file, "no schema_version")
    if version > SCHEMA_VERSION:
        raise UnsupportedError(f"{file}: schema version {version} needs a newer Weighbridge")


def _invalid(file: Path, cause: str) -> CheckpointError:
    fix = "Restore the file, or delete it and so the record: the model does not depend on it."
    message = "this is not a Weighbridge provenance record"
    return damaged("provenance-invalid", message, file=file, found=cause[:200], fix=fix)


def read_reciprocal_originals(path: Path) -> dict[str, float]:
    """All that opening a checkpoint needs, so it checks no more."""
    document = read_json(path, holds_file_names=True)
    _check_version(document, path)
    originals = document.get("reciprocal_originals", {})
    if not isinstance(originals, dict) or not all(isinstance(value, float) for value in originals.values()):
        raise _invalid(path, "reciprocal_originals must map names to numbers")
    return originals


def read_left_out(folder: Path) -> dict[str, str]:
    """What the conversion that wrote a folder names as left out."""
    with suppress(CheckpointError):  # the format's reader reports a damaged file
        path = folder / PROVENANCE
        if path.is_file() and isinstance(
            left_out := read_json(path, holds_file_names=True).get("left_out"), dict
        ):
            return left_out
    return {}
