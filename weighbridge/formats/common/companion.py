"""Quantization settings that a format keeps in a file of their own, beside `config.json`."""

from collections.abc import Iterable, Iterator

from weighbridge.formats.common.settings import Settings, quantization_sections
from weighbridge.storage.inventory import find_name
from weighbridge.storage.source import Source
from weighbridge.storage.text import read_json


def has_companion(source: Source, name: str) -> bool:
    return find_name(source.files, name) is not None


def read_companion(source: Source, name: str) -> Settings | None:
    found = find_name(source.files, name)
    if found is None or (source.headers_only and not source.files[found].exists()):
        return None
    return Settings(read_json(source.files[found]), str(source.files[found]), "settings")


def lists_algorithms(source: Source) -> bool:
    """Whether ModelOpt has been over the model. It leaves the `quant_method` of a native FP8 model alone."""
    return any(
        part.has("quantized_layers") for part in quantization_sections(source.config, source.config_file)
    )


def all_settings(source: Source, own_files: Iterable[str]) -> Iterator[Settings]:
    """Every place with quantization settings that a conversion writes anew or leaves out."""
    with source.surviving_damage():
        yield from quantization_sections(source.config, source.config_file)
        for name in own_files:
            if name.endswith(".json") and (companion := read_companion(source, name)):
                yield companion
