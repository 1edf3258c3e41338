"""Whether a model still reads and writes text as its reference does."""

from weighbridge.formats.common.tokenizer_files import TokenizerFiles, is_tokenizer_file
from weighbridge.verifiers.tokenizers.compare import compare_tokenizers
from weighbridge.verifiers.tokenizers.files import check_tokenizer_files

__all__ = ["TokenizerFiles", "check_tokenizer_files", "compare_tokenizers", "is_tokenizer_file"]
