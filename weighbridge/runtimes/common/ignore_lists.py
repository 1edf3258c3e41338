"""The list of unquantized modules, read in each of the ways that loaders read one."""

import fnmatch
import re
from collections.abc import Iterator, Sequence

from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.modelopt.config import COMPANION as MODELOPT_COMPANION
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.runtime import Rule
from weighbridge.runtimes.stored import Stored, once
from weighbridge.storage.text import read_json

# Where each format's loaders look for the list. They take the first key that has one, and no other key.
_KEYS = {
    "compressed-tensors": ("ignore",),
    "awq": ("modules_to_not_convert",),
    "modelopt": ("ignore", "exclude_modules"),
    "fp8": ("ignored_layers", "modules_to_not_convert"),
}
_ANY_KEY = ("ignored_layers", "ignore", "modules_to_not_convert", "exclude_modules")


class _IgnoreList:
    def __init__(self, entries: list[str], file: str) -> None:
        plain = [entry for entry in entries if not entry.startswith("re:")]
        globs = [entry for entry in plain if any(mark in entry for mark in "*?[")]
        stems = {entry: entry[:-1] for entry in globs if re.fullmatch(r"[^*?[]+\*", entry)}
        self._fragments, self._stems = Substrings(filter(None, plain)), Substrings(stems.values())
        self._globs = Patterns((fnmatch.translate(entry) for entry in globs if entry not in stems), file)
        self._expressions = Patterns((entry[3:] for entry in entries if entry.startswith("re:")), file)

    def readings(self, name: str) -> set[str]:
        """The readings under which the list holds this module."""
        found = {"regex"} if self._expressions.match(name) else set()
        if self._globs.match(name):
            found.add("glob")
        for start, _ in self._stems.spans(name):
            found.add("glob" if start == 0 else "segment" if name[start - 1] == "." else "")
        for start, stop in self._fragments.spans(name):
            found.add("substring")
            if name[start - 1 : start] in ("", ".") and name[stop : stop + 1] in ("", "."):
                is_first, is_last = start == 0, stop == len(name)
                found.add(
                    "exact" if is_first and is_last else "parent" if is_first else "suffix" if is_last else ""
                )
                found.add("" if "." in name[start:stop] else "segment")
        return found - {""}


def ignore_list(readings: set[str], reads_dtypes: bool = False) -> Rule:
    """The rule for a loader that reads entries in these ways, besides as exact names.

    A loader that `reads_dtypes` finds dense layers by their tensors, whatever the list says.
    """
    own = readings | {"exact"}

    def rule(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
        for module, held in _readings(stored).items():
            is_quantized = module in stored.checkpoint.weights
            if bool(held & own) == is_quantized and (is_quantized or not reads_dtypes):
                yield Problem(Effect.REJECTED, _ambiguous(module, held, is_quantized))

    return rule


def ambiguous_entries(stored: Stored) -> Iterator[Finding]:
    """Quantized layers that the list holds under some reading, even one that no known loader has."""
    for module, held in _readings(stored).items():
        if module in stored.checkpoint.weights:
            yield _ambiguous(module, held, True)


def ambiguous_entry(stored: Stored, module: str) -> Finding | None:
    """The finding for a module that a loader gets wrong, if the list holds it under some reading."""
    held = stored.format != "gptq" and _ignore_list(stored).readings(module)
    return _ambiguous(module, held, module in stored.checkpoint.weights) if held else None


def _ambiguous(module: str, held: set[str], is_quantized: bool) -> Finding:
    message = (
        "the layer is quantized, but under one reading the ignore list holds it"
        if is_quantized
        else "the layer is dense, but the loader reads the ignore list in a way that misses it"
    )
    found = f"a match {'' if is_quantized else 'only '}as {' and '.join(sorted(held))}"
    fix = "List exact module names, or let `weighbridge convert` write the list."
    return Finding("ignore-list-ambiguous", "warning", message, None, module, None, found, fix)


@once
def _ignore_list(stored: Stored) -> _IgnoreList:
    return _IgnoreList(ignore_entries(stored), stored.source.config_file)


@once
def _readings(stored: Stored) -> dict[str, set[str]]:
    """The Linears that the list holds under any reading, leaving out those that the reader has faulted."""
    checkpoint = stored.checkpoint
    if not checkpoint.weights or stored.format == "gptq":
        return {}
    entries = _ignore_list(stored)
    reported = {note.tensor for note in stored.source.notes if note.severity == "error"}
    modules = (*checkpoint.weights, *filter(stored.family.is_block_linear, stored.dense_matrices))
    return {name: found for name in modules if name not in reported and (found := entries.readings(name))}


def ignore_entries(stored: Stored, keys: Sequence[str] = ()) -> list[str]:
    """`keys` are those of a loader that has other ones than the format's usual."""
    companion = stored.source.files.get(MODELOPT_COMPANION)
    sections: list[object] = [dict(stored.settings.values)] if stored.settings else []
    if companion and companion.is_file():
        sections.append(read_json(companion).get("quantization"))
    for section in sections:
        for key in keys or _KEYS.get(stored.format, _ANY_KEY):
            names = section.get(key) if isinstance(section, dict) else None
            # Only fp8's loaders go on to the next key from an empty list.
            if isinstance(names, list) and (names or stored.format != "fp8"):
                return [name for name in names if isinstance(name, str)]
    return []
