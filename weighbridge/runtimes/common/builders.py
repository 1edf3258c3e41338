"""How a server reads each format's config as it builds a layer. SGLang began with vLLM's code for these."""

import re
from collections.abc import Callable, Iterable

from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.compressed_tensors.arguments import WeightArguments
from weighbridge.formats.gptq.config import Config as GptqConfig
from weighbridge.formats.humming.config import Config as HummingConfig
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.common.ignore_lists import ignore_entries
from weighbridge.runtimes.common.layers import (
    Building,
    Fits,
    Kind,
    Layer,
    TornLayerError,
    all_or_none,
    any_scheme,
)
from weighbridge.runtimes.stored import Stored

# What the server makes of an entry of the config, for this model.
Rename = Callable[[str], str]


def as_patterns(entries: Iterable[str], file: str) -> Patterns:
    """Exact names and `re:` patterns, in their order."""
    return Patterns((e[3:] if e.startswith("re:") else re.escape(e) + "$" for e in entries), file)


def is_listed(layer: Layer, holds: Callable[[str], bool]) -> bool:
    """A fused layer is listed under its own name, or under those of all its parts."""
    return holds(layer.name) or (layer.kind is Kind.LINEAR and all_or_none(map(holds, layer.parts)))


def group_fits(group: WeightArguments) -> Fits:
    def fits(scheme: Scheme) -> bool:
        built = (group.element, group.cell_rows, group.cell_columns, group.symmetric, group.activations)
        cells = (scheme.element, scheme.cell_rows, scheme.cell_columns)
        return built == (*cells, scheme.zero is None, scheme.activations)

    return fits


def by_group(group_of: Callable[[Layer], WeightArguments | None]) -> Building:
    """For compressed-tensors, which asks about a bank under the names of its first expert's matrices."""

    def build(layer: Layer) -> Fits | None:
        asked = [Layer(layer.kind, part) for part in layer.parts] if layer.kind is Kind.EXPERTS else [layer]
        group, *others = set(map(group_of, asked))
        if others:
            raise TornLayerError
        return group_fits(group) if group else None

    return build


def humming(stored: Stored, rename: Rename = str) -> Building:
    assert stored.settings is not None
    settings = stored.settings
    entries = list(map(rename, ignore_entries(stored)))
    config = HummingConfig(
        Settings({**settings.values, "ignored_layers": entries}, settings.file, settings.where)
    )

    def build(layer: Layer) -> Fits | None:
        if layer.kind not in (Kind.LINEAR, Kind.EXPERTS) or config.skips(layer.name):
            return None
        own = config.layer(layer.name)
        built = (own.element, own.cell_rows, own.cell_columns, own.zero, own.activations)
        return lambda s: built == (s.element, s.cell_rows, s.cell_columns, s.zero, s.activations)

    return build


def awq(stored: Stored, skipped: Iterable[str]) -> Building:
    fragments = Substrings(skipped)

    def build(layer: Layer) -> Fits | None:
        return any_scheme if is_offered(stored, layer) and not is_listed(layer, fragments.match) else None

    return build


def gptq(stored: Stored, is_quantized: Callable[[Layer], bool]) -> Building:
    config = GptqConfig(stored.as_loaded)

    def build(layer: Layer) -> Fits | None:
        if not (is_offered(stored, layer) and is_quantized(layer)) or config.skips(layer.name):
            return None
        own = config.layer(layer.name)
        return lambda scheme: (own.bits, own.cell_columns) == (scheme.element.bits, scheme.cell_columns)

    return build


def is_offered(stored: Stored, layer: Layer) -> bool:
    """Whether GPTQ and AWQ would quantize such a layer at all."""
    has_head = bool(stored.settings and stored.settings.values.get("lm_head"))
    return layer.kind in (Kind.LINEAR, Kind.EXPERTS) or (layer.kind is Kind.HEAD and has_head)
