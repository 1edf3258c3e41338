"""Loading a tokenizer as transformers does, from files that need not lie in one folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from weighbridge.formats.common.tokenizer_files import SETTINGS, TokenizerFiles
from weighbridge.inference.architecture import model_config
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.verifiers.tokenizers.library import library_errors


@contextmanager
def loaded(files: TokenizerFiles) -> Iterator[Any]:
    """The folder that it is loaded from holds no code, and its settings name none."""
    config = transformers.PreTrainedConfig(**files.config)
    with suppress(WeighbridgeError):
        config = model_config(files.config, SETTINGS)
    with TemporaryDirectory() as folder:
        for name in files.without_templates:
            Path(folder, name).write_bytes(as_loadable(files, name))
        with library_errors():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )
        yield tokenizer


def as_loadable(files: TokenizerFiles, name: str) -> bytes:
    """JSON in UTF-8. Another encoding is a finding of its own."""
    data = files.read(name)
    if name.endswith(".json") and (name == SETTINGS or json.detect_encoding(data) != "utf-8"):
        document = files.document(name)
        if document:
            return json.dumps({key: value for key, value in document.items() if key != "auto_map"}).encode()
    return data
