"""Text and JSON files, as editors and shells really save them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from weighbridge.ir.findings import CheckpointError, WeighbridgeError, damaged
from weighbridge.storage import limits

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(opening: bytes, file: object) -> None:
    if opening.startswith(_LFS_POINTER):
        raise damaged(
            "lfs-pointer",
            "this is a Git LFS pointer, not the file itself",
            file=file,
            fix="Run `git lfs pull` in the repository, or download the model again.",
        )


def unreadable(path: object, error: OSError) -> WeighbridgeError:
    if isinstance(error, FileNotFoundError):
        return damaged("file-missing", "the file is missing", file=path, fix="Download or copy it again.")
    return WeighbridgeError(f"{path}: cannot be read: {error.strerror or error}")


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error


def file_size(path: Path) -> int:
    with reading(path):
        size = path.stat().st_size
    if not path.is_file():
        raise WeighbridgeError(f"{path}: is not a regular file")
    return size


def read_text(path: Path, limit: int = limits.JSON_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32 text, with or without a byte order mark, and with Unix line ends."""
    if file_size(path) > limit:
        raise damaged("limit-exceeded", f"the file is larger than the limit of {limit:,} bytes", file=path)
    with reading(path):
        data = path.read_bytes()
    refuse_lfs_pointer(data, path)
    encoding = json.detect_encoding(data)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise damaged(
            "text-encoding",
            f"byte {error.start} is not valid {encoding.removesuffix('-sig').upper()}",
            file=path,
            fix="Save the file as UTF-8.",
        ) from error


def is_plain_utf8(path: Path) -> bool:
    """Whether a JSON file is free of a byte order mark, and not UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            return json.detect_encoding(file.read(4)) == "utf-8"
    except OSError:
        return True  # whoever needs the file names that fault


def read_json(path: Path, holds_file_names: bool = False) -> dict[str, Any]:
    return parse_json(read_text(path), path, holds_file_names)


def parse_json(text: str, file: object, holds_file_names: bool = False) -> dict[str, Any]:
    """A JSON object. A key given twice with different values is an error: either could be the meant one.

    Text must be Unicode, except that the bytes of a file name which is not UTF-8 are lone surrogates.
    """

    def invalid(cause: str) -> CheckpointError:
        return damaged("json-invalid", cause, file=file, fix="Restore the file from its source, or mend it.")

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if result[key] != value:
                    raise invalid(f"the key {key!r} is given twice, with different values")
        return result

    containers = text.count("[") + text.count("{")
    if containers + text.count(",") > limits.JSON_VALUES:
        message = f"JSON holds more values than the limit of {limits.JSON_VALUES:,}"
        raise damaged("limit-exceeded", message, file=file)
    try:
        document = json.loads(text, object_pairs_hook=build)
        if "\\ud" in text or "\\uD" in text:
            errors = "surrogateescape" if holds_file_names else "strict"
            json.dumps(document, ensure_ascii=False).encode(errors=errors)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        raise invalid(f"not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise invalid(f"expected a JSON object, not {type(document).__name__}")
    if containers > limits.JSON_DEPTH and _nests_too_deeply(document):
        raise _too_deep(file)
    return document


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _nests_too_deeply(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _too_deep(file: object) -> CheckpointError:
    return damaged(
        "limit-exceeded", f"JSON is nested deeper than the limit of {limits.JSON_DEPTH}", file=file
    )
