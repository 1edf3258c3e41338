"""Models on the Hugging Face Hub."""

import errno
import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from weighbridge.execution.progress import progress_shown
from weighbridge.ir.findings import Finding, UnsupportedError, WeighbridgeError
from weighbridge.storage import inventory
from weighbridge.storage.containers.gguf_splits import choose_model
from weighbridge.storage.hub.retries import busy_response, retried

# The library waits for ever unless it is told otherwise.
TIMEOUT_SECONDS = 30

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_GGUF_IN_REPOSITORY = re.compile(r"([^/@]+/[^/@]+)/([^@]+\.gguf)(@.*)?", re.IGNORECASE)
_HUB_PAGE = re.compile(r"(?:https?://(?:huggingface|hf)\.co/|hf://)([\w.-]+/[\w.-]+)")
_FILE_SUFFIXES = (".safetensors", ".json", *inventory.TORCH_SUFFIXES)


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    folder: Path
    # Every file of the repository, downloaded or not.
    files: list[str]
    # The Hub could not be asked, so `files` are only those that the cache has.
    from_cache: bool = False
    # Whether `commit` is known to be the revision that was asked for.
    is_confirmed: bool = True
    # The first file of the GGUF model that is meant, if one is.
    gguf: str | None = None

    @property
    def notes(self) -> list[Finding]:
        if self.is_confirmed:
            message = "the Hub cannot be reached, so this is the cached copy, which may lack side files"
            return [Finding("hub-unreachable", "warning", message)] if self.from_cache else []
        message = "the Hub cannot be reached, so this is the cached copy, which may be an older revision"
        found, fix = f"{self.repository}@{self.commit}", "Run again online, or name the commit."
        return [Finding("hub-unreachable", "warning", message, self.repository, found=found, fix=fix)]


def parse_id(label: str) -> tuple[str, str | None]:
    """The repository and revision of a Hub id. Anything else is a path that does not exist."""
    inner = _GGUF_IN_REPOSITORY.fullmatch(label)
    match = _HUB_ID.fullmatch(inner[1] + (inner[3] or "") if inner else label)
    if page := _HUB_PAGE.match(label):
        raise WeighbridgeError(f"{label}: name a Hub model by its id, {page[1]}")
    if match is None or label.lower().endswith(_FILE_SUFFIXES):
        raise WeighbridgeError(f"{label}: no such file or folder")
    parent = label.partition("/")[0]
    if Path(parent).is_dir() and match[2] is None:
        raise WeighbridgeError(
            f"{label}: no such file or folder in {parent}/. For the Hub model, write {label}@main."
        )
    return match[1], match[2]


def gguf_model(label: str, files: Collection[str]) -> str | None:
    """The GGUF model that `org/name/FILE.gguf[@revision]` names, or the only one of a repository."""
    inner = _GGUF_IN_REPOSITORY.fullmatch(label)
    return choose_model(label, files, inner[2] if inner else None)


def download(label: str, with_weights: bool = True) -> Snapshot:
    """Fetch a model into the Hub cache, without duplicate weights. Offline, the cache alone serves."""
    repository, revision = parse_id(label)
    from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

    with hub_errors(label):
        try:
            info = retried(lambda: HfApi().model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.DisabledRepoError):
            raise
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            try:
                # The cache never holds the duplicate weights, so no file can be demanded of it.
                cached = snapshot_download(
                    repository, revision=revision, local_files_only=True, allow_patterns=[]
                )
            except OSError:
                raise error from None
            folder = Path(cached)
            is_pinned = folder.name == revision
            # A Hub that answers at all can say later what the branch points to.
            if isinstance(error, errors.HfHubHTTPError) and not is_pinned:
                raise
            files = inventory.list_files(folder)
            return Snapshot(repository, folder.name, folder, files, True, is_pinned, gguf_model(label, files))
        files = sorted(item.rfilename for item in info.siblings or () if is_a_models_file(item.rfilename))
        gguf = gguf_model(label, files)
        if gguf and not with_weights:
            raise UnsupportedError(f"{label}: a GGUF file cannot be streamed. Run without --stream.")
        needed = (
            [n for n in inventory.split_names(gguf) if n in files] if gguf else _needed(files, with_weights)
        )
        wanted = list(map(glob.escape, needed))
        with _download_bars():
            folder = Path(
                retried(lambda: snapshot_download(repository, revision=info.sha, allow_patterns=wanted))
            )
            # Downloading by commit records no branch name, and the cache needs one to answer offline.
            with suppress(Exception):  # the model is here, whatever becomes of this request
                hf_hub_download(
                    repository,
                    inventory.CONFIG if inventory.CONFIG in needed else needed[0],
                    revision=revision,
                )
    snapshot = Snapshot(repository, folder.name, folder, files, gguf=gguf)
    # When its own request fails, the library returns whatever part of the commit the cache has.
    download_files(snapshot, [name for name in needed if not (folder / name).exists()])
    return snapshot


def is_a_models_file(name: str) -> bool:
    """Whether a name that the server lists stays inside the model's folder, and is no clutter."""
    return not (".." in name.split("/") or name.startswith("/") or "\\" in name or inventory.is_clutter(name))


def download_files(snapshot: Snapshot, names: list[str]) -> None:
    from huggingface_hub import hf_hub_download

    with hub_errors(snapshot.repository), _download_bars():
        for name in names:
            retried(partial(hf_hub_download, snapshot.repository, name, revision=snapshot.commit))


@contextmanager
def hub_errors(label: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except WeighbridgeError:
        raise
    except errors.GatedRepoError as error:
        raise WeighbridgeError(
            f"{label}: the repository is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise WeighbridgeError(f"{label}: the repository has no such revision") from error
    except errors.RepositoryNotFoundError as error:
        raise WeighbridgeError(
            f"{label}: no such local path, and no such Hub repository. If it is private, run `hf auth login`."
        ) from error
    except errors.DisabledRepoError as error:
        raise WeighbridgeError(f"{label}: the Hub has disabled this repository") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WeighbridgeError(
                f"{label}: the Hub cache has no space left. Move it with HF_HOME, or convert with --stream."
            ) from error
        if (response := busy_response(error)) is not None:
            raise WeighbridgeError(
                f"{label}: the Hub keeps answering with HTTP {response.status_code}. Run again later. "
                "To use a cached copy, name its commit (org/name@COMMIT) or set HF_HUB_OFFLINE=1."
            ) from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise WeighbridgeError(
            f"{label}: no such local path, and it could not be fetched from the Hub: {cause}"
        ) from error


def _needed(files: list[str], with_weights: bool) -> list[str]:
    top_level = [name for name in files if "/" not in name and not inventory.is_training_leftover(name)]
    safetensors = [name for name in top_level if name.endswith(".safetensors")]
    needed = [name for name in files if not inventory.reason_to_leave_out(name)]
    if not set(safetensors) & set(needed):
        needed += safetensors or [
            name for name in top_level if re.search(r"\.(bin|pth?)(\.index\.json)?$", name)
        ]
    return needed if with_weights else [name for name in needed if not inventory.is_weight_file(name)]


@contextmanager
def _download_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    silence = not progress_shown() and not are_progress_bars_disabled()
    if silence:
        disable_progress_bars()
    try:
        yield
    finally:
        if silence:
            enable_progress_bars()
