"""Tensors in files beside the model's own: a pooling layer, a value head, draft layers."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from weighbridge.ir.findings import CheckpointError, UnsupportedError
from weighbridge.ir.tensor import Tensor
from weighbridge.storage import inventory
from weighbridge.storage.containers.safetensors import read_header
from weighbridge.storage.containers.stored import read_range

_ZIP, _PICKLE = b"PK", b"\x80"


def read_side_weights(path: Path) -> dict[str, Tensor] | None:
    """None for a file that holds no tensors, or none that can be read without running code."""
    if not inventory.is_weight_file(path.name) or not path.is_file():
        return None
    if path.suffix.lower() == ".safetensors":
        with suppress(UnsupportedError):
            return read_header(path) or None
        return None
    # Any program may call its data `.bin`.
    opening = read_range(str(path), 0, min(path.stat().st_size, len(_ZIP))).tobytes()
    if not opening.startswith((_ZIP, _PICKLE)):
        return None
    from weighbridge.storage.containers.torch_reader import read_torch_content

    try:
        return dict(_tensors_in(read_torch_content(path), ())) or None
    except UnsupportedError:
        return None
    except CheckpointError as error:
        if error.finding.code == "file-truncated":
            raise
        return None  # some other archive or pickle


def _tensors_in(value: object, where: tuple[object, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(map(str, where)) or "tensor", value
    elif isinstance(value, dict | list):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(entry, (*where, key))
