"""Paths as users give them."""

import os
import re
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError

_HUB_PAGE = re.compile(r"(?:https?:/+(?:www\.)?(?:huggingface|hf)\.co/|hf:/+)([\w.-]+/[\w.-]+)")
# As scp, rsync and rclone name another machine's folder.
_REMOTE = re.compile(r"[\w.-]+@[\w.-]+:|[A-Za-z][\w.-]*:[A-Za-z~][^/]*/")


def local_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A URL is refused: as a path, `s3://bucket` would be a local folder named `s3:`."""
    text = os.fspath(given)
    path = Path(os.path.expanduser(text))
    if page := _HUB_PAGE.match(text):
        raise WeighbridgeError(
            f"{text}: this is a URL. To read a Hub model, name it by its id, {page[1]}. "
            "To publish one, write it to a local folder and run `hf upload`."
        )
    if _is_url(path) or (_REMOTE.match(text) and not os.path.lexists(path.parts[0])):
        raise WeighbridgeError(
            f"{text}: this is a URL or a remote place, and only local paths are read or written. "
            "Copy the files with the storage's own tool, or mount it. If it is local, start it with ./"
        )
    return path


def _is_url(path: Path) -> bool:
    """pathlib folds `//`, and a script may have put a folder in front. What is left is a name like `s3:`."""
    return any(
        part.endswith(":") and (depth == 0 or not os.path.isdir(Path(*path.parts[: depth + 1])))
        for depth, part in enumerate(path.parts)
    )


def check_writable(path: Path) -> None:
    """Refuse a file that could not be made, with its folders. It is tried, since permissions do not tell."""
    try:
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if os.path.isdir(path):
            raise WeighbridgeError(f"{path}: is a folder, so no file can be written there")
        if not folder.is_dir():
            raise WeighbridgeError(f"{path}: cannot be written, since {folder} is not a folder")
        if max(len(os.fsencode(part)) for part in path.parts) > os.pathconf(folder, "PC_NAME_MAX"):
            raise WeighbridgeError(f"{path}: cannot be written: the name is too long")
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise WeighbridgeError(f"{path}: cannot be written: {error.strerror}") from error


def replace_file(path: Path, content: bytes, failure: str = "cannot be written") -> None:
    """The file is whole or as it was. A link is replaced, since it may lead into the Hub's cache."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise WeighbridgeError(f"{path}: {failure}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
