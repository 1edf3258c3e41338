"""A GGUF header of a model with a vocabulary of Llama 3's size, over a file of holes.

python -m benchmarks.gguf_input SOURCE OUTPUT.gguf
"""

import sys
from pathlib import Path

import numpy as np

import weighbridge
from weighbridge.formats.adapter import Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.storage.containers.gguf import lay_out
from weighbridge.storage.output.writer import FilePlan

TOKENS, MERGES = 128_000, 280_000


def main(source: str, output: str) -> None:
    content = ADAPTERS["gguf"].write(weighbridge.open(source), Target("BF16")).gguf
    content.metadata |= {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [f"Ġt{number}" for number in range(TOKENS)],
        "tokenizer.ggml.token_type": np.ones(TOKENS, np.int32),
        "tokenizer.ggml.merges": [f"Ġt{number // 10} {number % 10}" for number in range(MERGES)],
    }
    header, placed = lay_out(content)
    FilePlan(header, tuple(placed)).create(Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
