"""A release's files, in a folder or on the Hub, and the report among them."""

import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from weighbridge.execution.runner import Threads
from weighbridge.formats.opening import Opener
from weighbridge.ir.findings import CheckpointError, WeighbridgeError
from weighbridge.reports.files import RENDERERS
from weighbridge.reports.model import Report
from weighbridge.storage import inventory, limits
from weighbridge.storage.digests import digest_file, digest_files
from weighbridge.storage.hub.hashes import fetch_file, listed_digests
from weighbridge.storage.hub.listing import Listing, list_files, parse_id
from weighbridge.storage.source import find_local
from weighbridge.storage.text import read_json
from weighbridge.verifiers.gate.documents import is_report, parse_report, read_report


class Release(ABC):
    label: str
    # Where the files are, unless they are on the Hub.
    root: Path | None = None
    commit: str | None = None
    # The file that is the checkpoint. None if a whole folder is.
    file: str | None = None
    # Every file of the checkpoint, whether or not it can be hashed.
    names: list[str]

    @cached_property
    def digests(self) -> dict[str, str]:
        return self._hash()

    @abstractmethod
    def _hash(self) -> dict[str, str]: ...

    @abstractmethod
    def neighbours(self) -> list[str]:
        """The files of the checkpoint's folder."""

    @abstractmethod
    def location_of(self, name: str) -> str: ...

    @abstractmethod
    def local_copy(self, name: str, scratch: Path) -> Path | None:
        """Of a JSON file among the neighbours."""


class _LocalRelease(Release):
    root: Path

    def __init__(self, label: str, root: Path, commit: str | None = None) -> None:
        self.label, self.root, self.commit = label, root, commit
        self.file, self._folder = (None, root) if root.is_dir() else (root.name, root.parent)
        self.names = [] if self.file else inventory.list_files(root)

    def _hash(self) -> dict[str, str]:
        return digest_files(self.root, Threads())

    def neighbours(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir()) if self.file else self.names

    def location_of(self, name: str) -> str:
        return str(self._folder / name)

    def local_copy(self, name: str, scratch: Path) -> Path | None:
        return path if (path := self._folder / name).is_file() else None


class _HubRelease(Release):
    def __init__(self, listing: Listing) -> None:
        self._listing, self.label, self.commit = listing, listing.label, listing.commit
        self.names = list(listing.files)
        # A repository that holds one GGUF file is still a whole folder, unless the id names that file.
        if listing.file and parse_id(listing.label)[1] != listing.folder:
            self.file, own = listing.file, inventory.split_names(listing.file)
            own += [inventory.CONFIG] if listing.file.lower().endswith(".safetensors") else []
            self.names = [name for name in own if name in listing.files]

    def _hash(self) -> dict[str, str]:
        return listed_digests(self._listing, self.names)

    def neighbours(self) -> list[str]:
        return list(self._listing.files)

    def location_of(self, name: str) -> str:
        return f"{self._listing.repository}/{self._listing.path_of(name)}@{self.commit}"

    def local_copy(self, name: str, scratch: Path) -> Path | None:
        if (content := fetch_file(self._listing, name, limits.JSON_BYTES)) is None:
            return None
        (copy := scratch / "fetched.json").write_bytes(content)
        return copy


def open_release(opener: Opener, location: str | Path, is_sidecar: bool = False) -> Release:
    label, path = str(location), find_local(location)
    if path is None:
        listing = list_files(label)
        if listing.cache is None:
            return _HubRelease(listing)
    elif path.is_dir() or is_sidecar:
        return _LocalRelease(label, path)
    origin = opener.source(location, faults=[]).origin
    return _LocalRelease(label, origin.root, origin.commit)


@dataclass(frozen=True)
class FoundReport:
    report: Report
    # Of its file, if it was read from one.
    location: str | None = None
    name: str | None = None
    digest: str | None = None
    # The release that it was found in.
    release: Release | None = None


def find_report(opener: Opener, given: str | Path | Report) -> FoundReport:
    """`given` is a report, its file, or a checkpoint that has one inside or beside it."""
    if isinstance(given, Report):
        return FoundReport(given)
    path = find_local(given)
    if path is None:
        name, at, revision = str(given).partition("@")
        folder, _, leaf = name.rpartition("/")
        is_file = Path(leaf).suffix.lower() in RENDERERS
        if is_file and "/" in folder and (at or not Path(folder.partition("/")[0] or "/").is_dir()):
            return _named_in(open_release(opener, folder + at + revision), leaf)
    else:
        is_file = not (path.is_dir() or inventory.is_weight_file(path.name) or inventory.is_gguf(path.name))
    if not is_file:
        return _latest_in(open_release(opener, given))
    report, path = read_report(given), path or Path(given)
    return FoundReport(report, str(path), path.name, digest_file(path))


def _named_in(release: Release, name: str) -> FoundReport:
    found = _reports_in(release, [name] if name in release.neighbours() else [])
    if not found:
        raise WeighbridgeError(f"{release.label}: it holds no JSON report of Weighbridge named {name}")
    return found[0]


def _latest_in(release: Release) -> FoundReport:
    """A report hashes the earlier ones. No report is chosen for its verdict."""
    found = _reports_in(release, _candidates(release.neighbours()))
    hashed = {digest for each in found for digest in each.report.checkpoint.files.values()}
    latest = list({each.digest: each for each in found if each.digest not in hashed}.values())
    if len(latest) == 1:
        return latest[0]
    if not latest:
        raise WeighbridgeError(
            f"{release.label}: it holds no JSON report of Weighbridge. Write one into it with "
            "`weighbridge verify PATH --against REF --report PATH/report.json`, or run "
            "`weighbridge gate REPORT --checkpoint PATH`."
        )
    raise WeighbridgeError(
        f"{release.label}: it holds several reports ({', '.join(str(each.name) for each in latest)}). "
        "Name one: `weighbridge gate REPORT --checkpoint PATH`."
    )


def _reports_in(release: Release, names: list[str]) -> list[FoundReport]:
    found, damaged = [], []
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as scratch:
        for name in names:
            location, leaf = release.location_of(name), PurePosixPath(name).name
            if (path := release.local_copy(name, Path(scratch))) is None:
                continue
            try:
                document = read_json(path, holds_file_names=True)
            except CheckpointError as error:  # it may be some other program's, and must still match its hash
                if not path.read_bytes().lstrip().startswith(b"["):
                    damaged.append(f"{location}: {error.finding.message}")
                continue
            if is_report(document) and "checkpoint" in document:
                report = parse_report(document, location)
                if release.file is None or release.file in report.checkpoint.files:
                    found.append(FoundReport(report, location, leaf, digest_file(path), release))
    if damaged and not found:
        raise WeighbridgeError(f"{release.label}: it holds no report that can be read. {damaged[0]}")
    return found


def _candidates(names: list[str]) -> list[str]:
    """A folder with a model's files of its own is another model, and its report is about that."""
    models = {PurePosixPath(name).parent for name in names if "/" in name and inventory.is_loaded(name)}
    documents = [name for name in names if name.lower().endswith(".json") and not inventory.is_loaded(name)]
    return [name for name in documents if models.isdisjoint(PurePosixPath(name).parents)]
