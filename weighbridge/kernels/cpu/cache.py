"""Numba's cache of compiled code, made safe against its own files.

Numba fails every call whose cache it cannot read, and runs whatever code a file holds. A power cut leaves
empty or half-written files, and two processes that compile at once can swap two files' names. Numba also
watches only a kernel's own source file, and would keep running the helpers of an earlier release.
"""

import pickle
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from weighbridge._version import __version__

_SOURCES = Path(__file__).parent


@cache
def _edition(sources: Path) -> tuple[object, ...]:
    return __version__, *(zlib.crc32(path.read_bytes()) for path in sorted(sources.glob("*.py")))


class _CheckedFiles:
    """Each entry carries its key and a checksum. One that fails them is compiled and saved again."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def load(self, key: object) -> object:
        with suppress(Exception):  # a damaged pickle can raise nearly anything
            checksum, content = self._files.load(key)
            if zlib.crc32(content) == checksum:
                saved_key, code = pickle.loads(content)
                return code if saved_key == (key, _edition(_SOURCES)) else None
        return None

    def save(self, key: object, code: object) -> None:
        content = dumps(((key, _edition(_SOURCES)), code))
        entry = zlib.crc32(content), content
        try:
            self._files.save(key, entry)
        except Exception:  # saving begins by reading the index
            self.flush()
            self._files.save(key, entry)


class KernelCache(FunctionCache):  # type: ignore[misc]
    _cache_file: Any

    def __init__(self, function: object) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import its whole compiler, and SciPy. Machine code needs only the allocator."""
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        """Numba would fail the call whose code it cannot save."""
        with suppress(OSError):
            super().save_overload(signature, result)
