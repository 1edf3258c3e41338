"""Downloads into the Hub's cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from weighbridge.execution.progress import progress, progress_shown
from weighbridge.execution.runner import Threads
from weighbridge.storage import inventory
from weighbridge.storage.hub.errors import hub_errors
from weighbridge.storage.hub.listing import CONNECTIONS, Listing
from weighbridge.storage.hub.retries import retried


def download(listing: Listing, with_weights: bool = True) -> Path:
    """Fetch a model, without duplicate weights, and give its folder. Offline, the cache alone serves."""
    if listing.cache:
        return listing.cache
    from huggingface_hub import hf_hub_download

    needed = _needed(listing)
    if not with_weights:
        needed = [name for name in needed if not inventory.is_weight_file(name)]
    download_files(listing, needed)
    # Downloading by commit records no branch name, and the cache needs one to answer offline.
    with suppress(Exception):  # the model is here, whatever becomes of this request
        probe = inventory.CONFIG if inventory.CONFIG in needed else needed[0]
        hf_hub_download(listing.repository, listing.path_of(probe), revision=listing.revision)
    return _snapshot_folder(listing) / listing.folder


def download_files(listing: Listing, names: list[str]) -> None:
    """File by file, since `snapshot_download` asks for a listing of its own, and waits for ever for it."""
    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> None:
        request = partial(hf_hub_download, listing.repository, listing.path_of(name), revision=listing.commit)
        retried(request, is_content=True)

    with hub_errors(listing.label), _download_bars(), progress("downloading", len(names), "file") as advance:
        for _ in Threads(CONNECTIONS).map(fetch, names):
            advance(1)


def _snapshot_folder(listing: Listing) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    repository = repo_folder_name(repo_id=listing.repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repository / "snapshots" / listing.commit


def _needed(listing: Listing) -> list[str]:
    files = list(listing.files)
    if listing.file:
        beside = [] if inventory.is_gguf(listing.file) else [inventory.CONFIG]
        return [name for name in (*inventory.split_names(listing.file), *beside) if name in files]
    top_level = [name for name in files if "/" not in name and not inventory.is_training_leftover(name)]
    safetensors = [name for name in top_level if name.endswith(".safetensors")]
    needed = [name for name in files if not inventory.reason_to_leave_out(name)]
    if not set(safetensors) & set(needed):
        needed += safetensors or [
            name for name in top_level if re.search(r"\.(bin|pth?)(\.index\.json)?$", name)
        ]
    return list(dict.fromkeys(needed))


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
