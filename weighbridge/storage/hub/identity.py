"""The name under which others can find a checkpoint."""

import re

from weighbridge.ir.checkpoint import Origin

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Where `snapshot_download` and `hf download` put a model.
_IN_THE_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})(/.*)?", re.ASCII)


def is_hub_id(name: str) -> bool:
    return _REPOSITORY.fullmatch(name) is not None


def repository_of(label: str) -> str | None:
    """Of a Hub id that may also name a subfolder, a file or a revision."""
    name = "/".join(label.partition("@")[0].split("/")[:2])
    return name if is_hub_id(name) else None


def hub_identity(origin: Origin) -> tuple[str | None, str | None]:
    """The Hub id and the commit, also of a folder in the Hub's cache that was named by its path."""
    if origin.hub_id or not (match := _IN_THE_CACHE.fullmatch(origin.root.as_posix())):
        return origin.hub_id, origin.commit
    return f"{match[1]}/{match[2]}{match[4] or ''}", match[3]
