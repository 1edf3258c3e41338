"""The faults for which llama.cpp refuses a GGUF file."""

from operator import setitem

import numpy as np

from tests.support.gguf_files import save_gguf
from weighbridge.ir.tensor import cast
from weighbridge.storage.containers.gguf import read_gguf

_TOKENS, _NORM = "tokenizer.ggml.tokens", "output_norm.weight"
# For a Llama with a byte-level tokenizer: the edit, and what the finding says.
FAULTS = {
    "wide key": (lambda file: file.metadata.update({"llama.block_count": np.uint64(2)}), "a key has a type"),
    "narrow norm": (lambda file: file.tensors.update({_NORM: cast(file.tensors[_NORM], "F16")}), "not F32"),
    "token lost": (lambda file: file.metadata[_TOKENS].pop(), "one token for each row"),
    "token twice": (
        lambda file: setitem(file.metadata[_TOKENS], -1, "a"),
        "two ids",
    ),
    "no kind": (lambda file: file.metadata.pop("tokenizer.ggml.model"), "no kind of tokenizer"),
    "unknown rule": (lambda file: file.metadata.update({"tokenizer.ggml.pre": "llama-9"}), "splitting rule"),
    "named like phi-3": (lambda file: file.metadata.update({"general.name": "My Phi3 tune"}), "for Phi-3"),
}


def with_fault(source, path, fault):
    content = read_gguf(source)
    FAULTS[fault][0](content)
    return save_gguf(content, path)
