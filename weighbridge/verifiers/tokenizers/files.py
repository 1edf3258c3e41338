"""The faults of a tokenizer's files that need no reference."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from weighbridge.formats.common.tokenizer_files import FAST, TokenizerFiles
from weighbridge.ir.findings import Finding, Severity

RESTORE = "Copy the tokenizer's files from the reference."


def check_tokenizer_files(side_files: Mapping[str, Path]) -> Iterator[Finding]:
    """The faults that need no reference."""
    files = TokenizerFiles({name: path for name, path in side_files.items() if path.is_file()}, {})
    for name in files.vocabularies:
        if name != "merges.txt" and not side_files[name].stat().st_size:
            yield Finding("tokenizer-empty", "error", "the vocabulary file is empty", name, fix=RESTORE)
    for kind, length in files.fixed_lengths().items():
        yield fixed_length(kind, length, "warning")


def fixed_length(kind: str, length: int, severity: Severity) -> Finding:
    message = (
        f"the tokenizer was saved with {kind} turned on, so whoever loads this file applies it to every text"
    )
    fix = f"Set {kind} to null in the file; calibration often leaves it behind."
    return Finding("tokenizer-length-fixed", severity, message, FAST, kind, None, f"{length} tokens", fix)
