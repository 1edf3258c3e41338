"""`modules_to_not_convert`, as transformers reads it."""

import re
from collections.abc import Callable, Iterable

from weighbridge.families import family_of
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.common.substrings import Substrings
from weighbridge.ir.name_order import first_of_its_kind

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


def all_but_skipped(reader: Reader, entries: Iterable[str]) -> Callable[[str], bool]:
    """Whether the config calls a module quantized.

    Skip lists often leave out what loaders never quantize, such as the head.
    So a dense layer is at fault only if the same layer of other blocks is quantized, or no layer at all is.
    """
    skipped, family = SkipList(entries, reader.source.config_file), family_of(reader.source.config)
    kinds = set(map(first_of_its_kind, reader.weights))

    def is_declared_quantized(module: str) -> bool:
        if module in reader.weights:
            return module not in skipped.names
        is_suspect = first_of_its_kind(module) in kinds if kinds else not family.is_head(module)
        return is_suspect and not any(map(skipped.covers, family.served_names([module])))

    return is_declared_quantized
