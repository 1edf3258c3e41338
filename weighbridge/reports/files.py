"""Reports as files. The extension picks the renderer."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import PydanticSerializationError

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.junit import render_junit
from weighbridge.reports.markdown import render_markdown
from weighbridge.reports.model import Report
from weighbridge.reports.wording import subjects_of
from weighbridge.storage import inventory
from weighbridge.storage.own_reports import is_report_file
from weighbridge.storage.paths import check_writable, local_path, replace_file

ReportPaths = str | Path | Sequence[str | Path] | None


def render_json(report: Report) -> str:
    # Only an escape holds a name that is not UTF-8. pydantic refuses it as a value, and garbles it as a key.
    names = "".join(name for _, subject in subjects_of(report) for name in subject.files)
    with suppress(PydanticSerializationError, UnicodeEncodeError):
        names.encode()
        return report.model_dump_json(indent=2) + "\n"
    plain = json.loads(json.dumps(report.model_dump()), parse_constant=lambda name: None)
    return json.dumps(plain, indent=2) + "\n"


def _render_html(report: Report) -> str:
    from weighbridge.reports.html import render_html

    return render_html(report)


RENDERERS: dict[str, Callable[[Report], str]] = {
    ".json": render_json,
    ".md": render_markdown,
    ".xml": render_junit,
    ".html": _render_html,
}


def report_paths(given: ReportPaths, taken: Iterable[Path] = ()) -> list[Path]:
    """Checked before the work, so that a mistyped name does not waste it. The work writes `taken` itself."""
    names = [] if given is None else [given] if isinstance(given, str | os.PathLike) else given
    paths, written = list(map(local_path, names)), {path.resolve() for path in taken}
    for path in paths:
        _check_suffix(path)
        check_writable(path)
        if inventory.is_loaded(path.name):
            raise WeighbridgeError(
                f"{path}: this is the name of a model's own file. Give the report another."
            )
        if _belongs_to_a_model(path):
            raise WeighbridgeError(f"{path}: the model has a file of this name. Give the report another.")
        if path.resolve() in written:
            raise WeighbridgeError(
                f"{path}: the conversion writes this file itself. Give the report another name."
            )
        if clash := written.union(map(Path.resolve, paths)).intersection(path.resolve().parents):
            raise WeighbridgeError(f"{path}: cannot be written, since {min(clash)} will be a file")
    return paths


def _belongs_to_a_model(path: Path) -> bool:
    if not (os.path.isfile(path) and path.stat().st_size) or is_report_file(path):
        return False
    neighbours = (each.name for each in path.parent.glob("*"))
    return any(inventory.is_model_file(name) or inventory.is_gguf(name) for name in neighbours)


def save(report: Report, paths: Iterable[Path]) -> Report:
    for path in paths:
        write_report(report, path)
    return report


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in RENDERERS:
        raise WeighbridgeError(f"{path}: a report's name must end in .json, .md, .xml (JUnit) or .html")


def write_report(report: Report, path: Path) -> None:
    """The file is whole or as it was, so that a gate never reads half a report."""
    _check_suffix(path)
    text = RENDERERS[path.suffix.lower()](report)
    replace_file(path, text.encode(), "the report cannot be written")
