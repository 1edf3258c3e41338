"""Failures inside the tokenizer libraries."""

from collections.abc import Iterator
from contextlib import contextmanager

from weighbridge.ir.findings import WeighbridgeError


class TokenizerError(WeighbridgeError):
    """A tokenizer cannot be loaded, or fails on a text."""


@contextmanager
def library_errors() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise TokenizerError(f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]) from error
