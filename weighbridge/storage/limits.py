"""Limits on untrusted input, set well above what real checkpoints need."""

# The safetensors library's own limit.
HEADER_BYTES = 100_000_000
# The index of a model with a million tensors is about 120 MB.
JSON_BYTES = 256 << 20
JSON_DEPTH = 64
TENSOR_COUNT = 2_000_000
TENSOR_RANK = 16
DIMENSION = 1 << 40
# A dense transform of this size takes 2 GiB as float64.
TRANSFORM_SIZE = 1 << 14
PATTERN_CHARACTERS = 100_000
