"""Auditing sidecars that come without a model's weights: one file, a folder, or a bundle of folders."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from weighbridge.formats.registry import read_checkpoint
from weighbridge.formats.turboquant.json_schemas import KINDS, POLARQUANT, Kind
from weighbridge.formats.turboquant.sidecar import BUNDLE_FOLDERS, SIDECAR_BYTES, find_sidecars
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.reports.model import Check
from weighbridge.storage import inventory
from weighbridge.storage.paths import local_path
from weighbridge.storage.source import Source, open_source
from weighbridge.storage.text import parse_json, read_json, read_text
from weighbridge.verifiers.job import CheckOptions, Job, Outcome
from weighbridge.verifiers.sidecars.checks import check_sidecars
from weighbridge.verifiers.sidecars.model import Model
from weighbridge.verifiers.sidecars.weights import compare_weights

_WEIGHT_ENDINGS = (".safetensors", ".index.json", ".pt", ".pth")


def is_sidecar_input(path: str | Path) -> bool:
    """Whether a path is one sidecar, or a folder or bundle with sidecars and no weights of its own."""
    path = local_path(path)
    return bool(_sidecars_at(path)) and (path.is_file() or not _has_weights(path))


def audit_sidecar_input(
    path: str | Path, options: CheckOptions, reference: Checkpoint | None = None, headers_only: bool = False
) -> list[Outcome]:
    """Each sidecar is held against the nearest config and weights, or else against the reference's config."""
    path = local_path(path)
    sidecars = _sidecars_at(path)
    if not sidecars:
        raise WeighbridgeError(f"{path}: there is no sidecar here")
    root = path if path.is_dir() else path.parent
    faults: list[Finding] = []
    opened: list[tuple[Source, Checkpoint]] = []

    @cache
    def model_in(folder: Path | None) -> Model:
        if folder is None:
            return Model(reference.config, reference.origin.label) if reference else Model()
        try:
            if not _has_weights(folder):
                file = _files_in(folder)[inventory.find_name(_files_in(folder), inventory.CONFIG) or ""]
                return Model(read_json(file), str(file))
            source = open_source(folder, faults)
            source.headers_only = headers_only
            opened.append((source, read_checkpoint(source)))
            return Model(source.config, source.config_file, opened[-1][1])
        except CheckpointError as error:
            faults.append(error.finding)
            return Model()

    found = [(kind, file, model_in(_model_folder(file, root))) for kind, file in sidecars]
    outcomes = check_sidecars(found, options.kernel_source)
    if faults:
        check = Check(name="sidecar-model", status="failed", summary="the model's own files are damaged")
        outcomes.append(Outcome(check, faults))
    if reference is not None:
        # The model in `mtp/` is a draft model, not the one that the reference is the source of.
        jobs = [
            Job(*pair, reference, options)
            for pair in opened
            if pair[0].origin.root != root.absolute() / "mtp"
        ]
        outcomes.append(compare_weights(next(iter(jobs), None), [kind for kind, _ in sidecars]))
    return outcomes


def _sidecars_at(path: Path) -> list[tuple[Kind, Path]]:
    if path.is_dir():
        return find_sidecars(
            {
                folder + name: file
                for folder in BUNDLE_FOLDERS
                for name, file in _files_in(path / folder).items()
            }
        )
    kind = _kind_of(path) if path.is_file() else None
    return [(kind, path)] if kind else []


def _kind_of(file: Path) -> Kind | None:
    """By the file's name; for a renamed one, by its content."""
    name = file.name.lower()
    if named := [kind for kind in KINDS if kind.file == name]:
        return named[0]
    if name.endswith(".json") and name != inventory.CONFIG:
        with suppress(CheckpointError):
            document = parse_json(read_text(file, SIDECAR_BYTES), file)
            method = document.get("method", POLARQUANT.method if "max_block_mse" in document else None)
            return next((kind for kind in KINDS if kind.method == method), None)
    return None


def _files_in(folder: Path) -> dict[str, Path]:
    try:
        files = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise WeighbridgeError(f"{folder}: cannot be listed: {error.strerror}") from error
    return {file.name: file for file in files if not inventory.is_clutter(file.name)}


def _has_weights(folder: Path) -> bool:
    names = [name.lower() for name in _files_in(folder)]
    return any(name.endswith(_WEIGHT_ENDINGS) or name == inventory.TORCH_SINGLE_FILE for name in names)


def _model_folder(sidecar: Path, root: Path) -> Path | None:
    """The sidecar's own folder; in a bundle, also the root or `text/`. `mtp/` holds a model of its own."""
    own = sidecar.parent
    folders = [own] if own == root / "mtp" else [own, root, root / "text"]
    return next((each for each in folders if inventory.find_name(_files_in(each), inventory.CONFIG)), None)
