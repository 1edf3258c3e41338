"""The tokenizer inside a GGUF file, as the files that transformers and the checks read."""

import tempfile
from functools import cache
from pathlib import Path

from weighbridge.ir.findings import UnsupportedError
from weighbridge.storage.containers.gguf import Metadata


def unpack_side_files(metadata: Metadata) -> dict[str, Path]:
    from weighbridge.formats.gguf.tokenizer import tokenizer_files

    try:
        contents = {name: build() for name, build in tokenizer_files(metadata).items()}
    except UnicodeEncodeError as error:
        raise UnsupportedError("a token or a template is not UTF-8") from error
    if not contents:
        return {}
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return {name: folder / name for name in contents}


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A checkpoint is never closed, so its files last until the process ends."""
    return tempfile.TemporaryDirectory(prefix="weighbridge-")
