"""Limits on untrusted input, set well above what real checkpoints need."""

import math
from collections.abc import Sequence

from weighbridge.ir.findings import damaged

# The safetensors library's own limit.
HEADER_BYTES = 100_000_000
# The index of a model with a million tensors is about 120 MB.
JSON_BYTES = 256 << 20
JSON_DEPTH = 64
# Bounds the memory of parsing: three bytes of text can make an object of seventy.
JSON_VALUES = 12_000_000
TENSOR_COUNT = 2_000_000
TENSOR_RANK = 16
DIMENSION = 1 << 40
# No file size bounds the rows of an empty tensor, and they are still walked.
EMPTY_DIMENSION = 1 << 28
# A dense transform of this size takes 2 GiB as float64.
TRANSFORM_SIZE = 1 << 14
PATTERN_CHARACTERS = 100_000
# In one GGUF header, which `HEADER_BYTES` bounds too. The largest vocabularies have a million strings.
GGUF_KEYS = 10_000
GGUF_TENSORS = 100_000
GGUF_STRINGS = 4_000_000


def check_shape(shape: Sequence[int], file: str, tensor: str) -> None:
    most = EMPTY_DIMENSION if 0 in shape else DIMENSION
    if len(shape) > TENSOR_RANK or math.prod(filter(None, shape)) > most:
        message = f"the shape is past the limit of {TENSOR_RANK} axes and {most:,} elements"
        raise damaged(
            "limit-exceeded", message, file=file, tensor=tensor, fix="Download or copy the file again."
        )
