"""What a Hub id names: a commit, a folder in it, and perhaps one file."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from weighbridge.ir.checkpoint import Origin
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.storage import inventory
from weighbridge.storage.containers.gguf_splits import choose_model
from weighbridge.storage.hub.errors import hub_errors
from weighbridge.storage.hub.retries import retried

# The library waits for ever unless it is told otherwise.
TIMEOUT_SECONDS = 30
CONNECTIONS = 8

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[^/@]+)*)/?(?:@([\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", *inventory.TORCH_SUFFIXES)
_MOST_LISTED = 30


@dataclass(frozen=True, slots=True)
class ListedFile:
    """Mirrors and the cache list only names."""

    size: int | None = None
    # Of a file in LFS or Xet.
    sha256: str | None = None
    # Git's own hash, which for such a file is that of its pointer.
    blob_id: str | None = None


@dataclass(frozen=True)
class Listing:
    label: str
    repository: str
    revision: str | None
    commit: str
    # Every file below `folder`, downloaded or not, by its path from there.
    files: dict[str, ListedFile] = field(default_factory=dict)
    folder: str = ""
    # The file that is the checkpoint, or the first of a GGUF model's. None if the folder is.
    file: str | None = None
    # Where the cache has `folder`, if the Hub could not be asked. `files` are then only those it has.
    cache: Path | None = None

    def path_of(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    def origin(self, root: Path) -> Origin:
        hub_id = f"{self.repository}/{self.folder}" if self.folder else self.repository
        return Origin(self.label, root, hub_id=hub_id, commit=self.commit)

    @property
    def notes(self) -> list[Finding]:
        if self.cache is None:
            return []
        if self.commit == self.revision:
            message = "the Hub cannot be reached, so this is the cached copy, which may lack side files"
            return [Finding("hub-unreachable", "warning", message)]
        message = "the Hub cannot be reached, so this is the cached copy, which may be an older revision"
        found, fix = f"{self.repository}@{self.commit}", "Run again online, or name the commit."
        return [Finding("hub-unreachable", "warning", message, self.repository, found=found, fix=fix)]


def parse_id(label: str) -> tuple[str, str, str | None]:
    """The parts of `org/name[/path][@revision]`. Anything else is a local path that does not exist."""
    match = _HUB_ID.fullmatch(label)
    if match is None or match[1].lower().endswith(_FILE_SUFFIXES) or {".", ".."} & {*match[2].split("/")}:
        raise WeighbridgeError(f"{label}: no such file or folder")
    parent = label.partition("/")[0]
    if Path(parent).is_dir() and match[3] is None:
        raise WeighbridgeError(
            f"{label}: no such file or folder in {parent}/. For the Hub model, write {label}@main."
        )
    return match[1], match[2].removeprefix("/"), match[3]


def list_files(label: str) -> Listing:
    """Asks the Hub, or the cache if the Hub cannot be reached."""
    repository, path, revision = parse_id(label)
    from huggingface_hub import HfApi, errors

    with hub_errors(label):
        try:
            info = retried(
                lambda: HfApi().model_info(
                    repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS
                )
            )
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.DisabledRepoError):
            raise
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            cached = _list_cache(label, repository, path, revision)
            # A Hub that answers at all can say later what the branch points to.
            if cached is None or (isinstance(error, errors.HfHubHTTPError) and cached.commit != revision):
                raise
            return cached
    files = {
        item.rfilename: ListedFile(item.size, item.lfs.sha256 if item.lfs else None, item.blob_id)
        for item in sorted(info.siblings or (), key=lambda item: item.rfilename)
        if _is_a_models_file(item.rfilename)
    }
    return _narrowed(Listing(label, repository, revision, str(info.sha), files), path)


def _list_cache(label: str, repository: str, path: str, revision: str | None) -> Listing | None:
    """None unless the cache has the weights. What was never downloaded must not be reported as damage."""
    from huggingface_hub import snapshot_download

    try:
        # The cache never holds the duplicate weights, so no file can be demanded of it.
        root = Path(
            snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except OSError:
        return None
    if not (root / path).exists():
        return None
    files = dict.fromkeys(inventory.list_files(root), ListedFile())
    listing = _narrowed(Listing(label, repository, revision, root.name, files), path)
    if listing.file:
        is_whole = listing.files.keys() >= {*inventory.split_names(listing.file)}
    else:
        weights = [name for name in listing.files if "/" not in name and inventory.is_weight_file(name)]
        shards = [match for name in weights if (match := inventory.SHARD_NAME.match(name))]
        is_whole = bool(weights) and all(len(shards) >= int(match[3]) for match in shards)
    return replace(listing, cache=root / listing.folder) if is_whole else None


def _narrowed(whole: Listing, path: str) -> Listing:
    """`path` means in a repository what it would in a local copy of it."""
    folder, _, name = path.rpartition("/") if path in whole.files else (path, "", "")
    listing = replace(whole, folder=folder)
    prefix = listing.path_of("")
    files = {n.removeprefix(prefix): file for n, file in whole.files.items() if n.startswith(prefix)}
    if path and not files:
        raise WeighbridgeError(
            f"{whole.label}: no such file or folder in the repository. {_offer(whole.files)}"
        )
    if name and not inventory.stands_for_its_folder(name, [n for n in files if "/" not in n]):
        return replace(listing, files=files, file=inventory.split_names(name)[0])
    return replace(listing, files=files, file=None if name else choose_model(whole.label, files))


def _offer(names: Collection[str]) -> str:
    weights = [name for name in names if inventory.is_weight_file(name) or inventory.is_gguf(name)]
    return f"Its weight files: {', '.join(weights[:_MOST_LISTED]) or 'none'}"


def _is_a_models_file(name: str) -> bool:
    """Whether a name that the server lists stays inside the model's folder, and is no clutter."""
    return not (".." in name.split("/") or name.startswith("/") or "\\" in name or inventory.is_clutter(name))
