"""Reading the documents that the gate is given: a saved report, and a policy."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.model import Report
from weighbridge.storage.text import read_json, read_text
from weighbridge.verifiers.gate.policy import KEYS, Policy

Model = TypeVar("Model", bound=BaseModel)

_POLICY_BYTES = 1 << 20
_PROBLEMS_SHOWN = 3


def read_report(path: str | Path) -> Report:
    """Read a JSON report that `convert`, `verify` or `audit` saved."""
    path = Path(path).expanduser()
    if path.suffix.lower() in (".md", ".xml", ".html"):
        raise WeighbridgeError(
            f"{path}: only a JSON report can be read back. Write one with --report FILE.json."
        )
    document = read_json(_existing(path))
    if "schema_version" not in document or "verdict" not in document:
        raise WeighbridgeError(
            f"{path}: this is not a Weighbridge report: it has no schema_version or verdict"
        )
    return _validated(Report, document, path)


def read_policy(path: str | Path) -> Policy:
    path = Path(path).expanduser()
    try:
        document = tomllib.loads(read_text(_existing(path), _POLICY_BYTES))
    except (ValueError, RecursionError) as error:
        raise WeighbridgeError(f"{path}: not valid TOML: {error}") from error
    if not document:
        raise WeighbridgeError(f"{path}: the policy is empty. For the default policy, give none.")
    return _validated(Policy, document, path)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise WeighbridgeError(f"{path}: no such file")
    return path


def _validated(model: type[Model], document: dict[str, Any], path: Path) -> Model:
    version = document.get("schema_version")
    if type(version) is int and version > model.model_fields["schema_version"].default:
        raise WeighbridgeError(f"{path}: schema version {version} needs a newer Weighbridge")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = "; ".join(map(_problem, error.errors()[:_PROBLEMS_SHOWN]))
        raise WeighbridgeError(f"{path}: not a valid {model.__name__.lower()}: {problems}") from error


def _problem(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return ": ".join(filter(None, (key, error["msg"].removeprefix("Value error, "))))
    guesses = get_close_matches(str(error["loc"][-1]), KEYS, n=1, cutoff=0.5)
    if guesses == [error["loc"][-1]]:
        return f"the key {key} is in the wrong table"
    return f"unknown key {key}" + (f" (did you mean {guesses[0]}?)" if guesses else "")
