"""Whether a model still reads and writes text as its reference does."""

from weighbridge.verifiers.tokenizers.compare import compare_tokenizers
from weighbridge.verifiers.tokenizers.files import TokenizerFiles, check_tokenizer_files, is_tokenizer_file

__all__ = ["TokenizerFiles", "check_tokenizer_files", "compare_tokenizers", "is_tokenizer_file"]
