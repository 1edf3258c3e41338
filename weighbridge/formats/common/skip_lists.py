"""`modules_to_not_convert`, as transformers reads it."""

import re
from collections.abc import Iterable

from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.substrings import Substrings

_PLAIN_NAME = re.compile(r"[\w.-]*")


class SkipList:
    """An entry is the end of a module's name, or an expression that matches the module or a parent of it."""

    def __init__(self, entries: Iterable[str], file: str) -> None:
        self.names = frozenset(entries)
        # Lists name thousands of modules, and trying each as an expression would be quadratic.
        self._plain = Substrings(filter(None, self.names))
        expressions = sorted(entry for entry in self.names if not _PLAIN_NAME.fullmatch(entry))
        # Some lists hold shell wildcards such as `*mlp.gate`, which are meant for other loaders.
        self._expressions = Patterns(
            (rf"(?:{'.' * entry.startswith('*')}{entry})(?:(?<=\.)|(?=\.|$))" for entry in expressions), file
        )

    def covers(self, module: str) -> bool:
        return self._expressions.match(module) or any(
            stop == len(module) or (start == 0 and "." in module[stop - 1 : stop + 1])
            for start, stop in self._plain.spans(module)
        )
