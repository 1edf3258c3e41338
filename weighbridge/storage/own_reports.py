"""Weighbridge's reports inside a model's folder. They vouch for that folder, and for no copy of it."""

import re
from contextlib import suppress
from pathlib import Path

from weighbridge.storage import inventory

# How each form begins: JSON, Markdown, JUnit and HTML.
_START = re.compile(
    rb'\{\s*"schema_version":\s*\d+,\s*"command":\s*"\w+",\s*"verdict":'
    rb"|## Weighbridge \w+: (PASS|FAIL)"
    rb'|(<\?xml[^>]*>\s*)?<testsuites name="weighbridge '
    rb"|<!doctype html>(?s:.*)script-src 'sha256-[^>]*>\s*<title>(PASS|FAIL): "
)
_START_BYTES = 512
_RENDERINGS = (".html", ".md", ".xml")


def report_files(root: Path, names: list[str]) -> set[str]:
    """The JSON reports among these files, and the renderings that are named like them."""
    reports = {
        name
        for name in names
        if name.lower().endswith(".json") and not inventory.is_loaded(name) and is_report_file(root / name)
    }
    renderings = {name.rpartition(".")[0] + suffix for name in reports for suffix in _RENDERINGS}
    return reports | (renderings.intersection(names) - {"README.md"})


def is_report_file(path: Path) -> bool:
    with suppress(OSError):  # whoever needs the file says what is wrong with it
        if path.is_file():
            with path.open("rb") as file:
                return _START.match(file.read(_START_BYTES)) is not None
    return False
