"""Reports as files."""

from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.model import Report


def check_report_path(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise WeighbridgeError(f"{path}: a report's name must end in .json")


def write_report(report: Report, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise WeighbridgeError(f"{path}: the report cannot be written: {error.strerror}") from error
