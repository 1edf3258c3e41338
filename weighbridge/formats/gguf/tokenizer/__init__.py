"""A tokenizer as GGUF metadata, and as the files that transformers loads."""

from weighbridge.formats.gguf.tokenizer.from_files import tokenizer_metadata
from weighbridge.formats.gguf.tokenizer.to_files import special_ids, tokenizer_files

__all__ = ["special_ids", "tokenizer_files", "tokenizer_metadata"]
