"""The SHA-256 of a Hub model's files, without fetching its weights."""

import hashlib
import re
from functools import partial

from weighbridge.execution.runner import Threads
from weighbridge.storage.hub.errors import hub_errors
from weighbridge.storage.hub.listing import CONNECTIONS, TIMEOUT_SECONDS, Listing
from weighbridge.storage.hub.remote import RemoteFile
from weighbridge.storage.hub.retries import retried

# The Hub keeps any larger file in LFS or Xet, and then lists its SHA-256.
_FETCHED_BYTES = 10 << 20
_SHA256 = re.compile(r"[0-9a-f]{64}")


def listed_digests(listing: Listing, names: list[str]) -> dict[str, str]:
    """Git has no SHA-256 of the small files, so those are fetched. A large file without one is left out."""
    digests = Threads(CONNECTIONS).map(partial(_digest, listing), names)
    return {name: digest for name, digest in zip(names, digests, strict=True) if digest}


def fetch_file(listing: Listing, name: str, limit: int) -> bytes | None:
    """None if the file is larger than `limit`."""
    return _fetch(_locate(listing, name)[0], limit)


def _digest(listing: Listing, name: str) -> str | None:
    if listed := listing.files[name].sha256:
        return listed
    remote, etag = _locate(listing, name)
    if etag and _SHA256.fullmatch(etag):
        return etag
    content = _fetch(remote, _FETCHED_BYTES)
    return None if content is None else hashlib.sha256(content).hexdigest()


def _fetch(remote: RemoteFile, limit: int) -> bytes | None:
    return remote.fetch(0, remote.size) if remote.size <= limit else None


def _locate(listing: Listing, name: str) -> tuple[RemoteFile, str | None]:
    """Mirrors list only names. The ETag of a file in LFS is its SHA-256 there too."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(listing.repository, listing.path_of(name), revision=listing.commit)
    listed = listing.files[name]
    if listed.size is not None and listed.blob_id is not None:
        return RemoteFile(listing.label, url, listed.size), None
    with hub_errors(listing.label):
        metadata = retried(lambda: get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS))
    return RemoteFile(listing.label, url, metadata.size or 0), metadata.etag
