"""The list of unquantized modules, read in each of the ways that loaders read one."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from weighbridge.families import family_of
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.settings import find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.storage.source import Source
from weighbridge.storage.text import read_json
from weighbridge.verifiers.audit.loaders import SERVERS, for_loaders

_KEYS = ("ignored_layers", "ignore", "modules_to_not_convert", "exclude_modules")
# How each loader reads the list of each format. An exact name counts for all of them.
_READINGS = {
    "compressed-tensors": {"transformers": {"regex"}, "vllm": {"regex"}, "sglang": {"regex", "suffix"}},
    "modelopt": {"vllm": {"substring", "glob"}, "sglang": {"glob", "segment"}},
    "humming": {"vllm": {"substring", "regex"}, "sglang": {"substring", "regex"}, "humming": {"substring"}},
    "awq": {"transformers": {"suffix", "parent", "glob"}, "vllm": {"substring"}, "sglang": {"substring"}},
}
_STACKED = re.compile(r"(.*\.experts)\.[a-z_]+(\.weight)?")
_HEAD_LENGTH = 8


class _Fragments:
    """Finds entries inside a name, in time that does not grow with their number."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set(entries) - {""}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for entry in self._entries:
            self._lengths[entry[:_HEAD_LENGTH]].add(len(entry))

    def spans(self, name: str) -> Iterator[tuple[int, int]]:
        for head, lengths in self._lengths.items():
            start = name.find(head)
            while start >= 0:
                for length in lengths:
                    if start + length <= len(name) and name[start : start + length] in self._entries:
                        yield start, start + length
                start = name.find(head, start + 1)


class _IgnoreList:
    def __init__(self, entries: list[str], file: str) -> None:
        plain = [entry for entry in entries if not entry.startswith("re:")]
        globs = [entry for entry in plain if any(mark in entry for mark in "*?[")]
        stems = {entry: entry[:-1] for entry in globs if re.fullmatch(r"[^*?[]+\*", entry)}
        self._fragments, self._stems = _Fragments(plain), _Fragments(stems.values())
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


def check_ignore_list(source: Source, checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    family = family_of(checkpoint.config)
    loaders = _READINGS.get(checkpoint.format)
    if loaders is None or not checkpoint.weights:
        return
    entries = _IgnoreList(_entries(source), source.config_file)
    reported = {note.tensor for note in checkpoint.notes if note.severity == "error"}
    fix = "List exact module names, or let `weighbridge convert` write the list."

    def ignoring(readings: set[str]) -> list[str]:
        return [name for name, own in loaders.items() if "exact" in readings or readings & own]

    for module in checkpoint.weights:
        if (readings := entries.readings(module)) and module not in reported:
            message = "the layer is quantized, but under one reading the ignore list holds it"
            found = f"a match as {' and '.join(sorted(readings))}"
            finding = Finding("ignore-list-ambiguous", "warning", message, None, module, None, found, fix)
            yield for_loaders(finding, ignoring(readings), runtime)
    # Humming's loaders look at the stored dtype, so a dense layer is safe whatever the list says.
    if checkpoint.format == "humming":
        return
    for module in filter(family.is_block_linear, dense_matrices(checkpoint)):
        readings = set() if module in reported else entries.readings(module)
        if readings and (missing := [name for name in loaders if name not in ignoring(readings)]):
            message = "the layer is dense, but the loader reads the ignore list in a way that misses it"
            found = f"a match only as {' and '.join(sorted(readings))}"
            finding = Finding("ignore-list-ambiguous", "warning", message, None, module, None, found, fix)
            yield for_loaders(finding, missing, runtime)
    for bank in _dense_banks(checkpoint):
        names = family.loader_names([bank, f"{bank}.0.gate_proj", f"{bank}.gate_up_proj"])
        if not any(map(entries.readings, names)):
            message = "the stacked experts were left dense, but the config does not exclude them"
            fix = "Quantize them, or add them to the ignore list."
            finding = Finding("dense-layer-not-ignored", "warning", message, tensor=bank, fix=fix)
            yield for_loaders(finding, SERVERS, runtime)


def _dense_banks(checkpoint: Checkpoint) -> list[str]:
    stacks = (name for name, tensor in checkpoint.tensors.items() if len(tensor.shape) == 3)
    return sorted({match[1] for name in stacks if (match := _STACKED.fullmatch(name))})


def _entries(source: Source) -> list[str]:
    settings = find_quantization(source.config, source.config_file)
    sections = [dict(settings.values)] if settings else []
    if (path := source.files.get("hf_quant_config.json")) and path.is_file():
        sections.append(read_json(path).get("quantization") or {})
    for section in sections:
        for key in _KEYS:
            if isinstance(section, dict) and isinstance(names := section.get(key), list):
                return [name for name in names if isinstance(name, str)]
    return []
