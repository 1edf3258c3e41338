"""Quantization settings that a format keeps in a file of their own, beside `config.json`."""

from weighbridge.formats.common.settings import Settings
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
