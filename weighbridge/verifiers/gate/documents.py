"""Reading the documents that the gate is given: a saved report, and a policy."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.model import Report
from weighbridge.storage.paths import local_path
from weighbridge.storage.text import read_json, read_text
from weighbridge.verifiers.gate.policy import KEYS, Policy

Model = TypeVar("Model", bound=BaseModel)
GivenPolicy = str | Path | Mapping[str, Any] | Policy | None

BUILT_IN_POLICIES = ("quantized",)
_POLICY_BYTES = 1 << 20
_PROBLEMS_SHOWN = 3


def read_report(path: str | Path) -> Report:
    """Read a JSON report that `convert`, `verify` or `audit` saved."""
    path = local_path(path)
    if path.suffix.lower() in (".md", ".xml", ".html"):
        raise WeighbridgeError(
            f"{path}: only a JSON report can be read back. Write one with --report FILE.json."
        )
    return parse_report(read_json(_existing(path), holds_file_names=True), path)


def is_report(document: dict[str, Any]) -> bool:
    return "schema_version" in document and "verdict" in document


def parse_report(document: dict[str, Any], where: object) -> Report:
    if not is_report(document):
        raise WeighbridgeError(
            f"{where}: this is not a Weighbridge report: it has no schema_version or verdict"
        )
    return _validated(Report, document, where)


def built_in_policy(name: str) -> Path:
    if name not in BUILT_IN_POLICIES:
        raise WeighbridgeError(
            f"{name!r} is not a built-in policy. They are: {', '.join(BUILT_IN_POLICIES)}."
        )
    return Path(__file__).with_name(f"{name}.toml")


def read_policy(given: GivenPolicy) -> Policy:
    """A file wins over a built-in policy of the same name."""
    if given is None or isinstance(given, Policy):
        return given or Policy()
    if isinstance(given, Mapping):
        return _policy(dict(given), "policy")
    path = local_path(given)
    if str(given) in BUILT_IN_POLICIES and not path.is_file():
        path = built_in_policy(str(given))
    if not path.exists():
        raise WeighbridgeError(
            f"{path}: no such file. The built-in policies are: {', '.join(BUILT_IN_POLICIES)}."
        )
    try:
        document = tomllib.loads(read_text(path, _POLICY_BYTES))
    except (ValueError, RecursionError) as error:
        raise WeighbridgeError(f"{path}: not valid TOML: {error}") from error
    return _policy(document, path)


def _policy(document: dict[str, Any], where: object) -> Policy:
    if not document:
        raise WeighbridgeError(f"{where}: the policy is empty. For the default policy, give none.")
    return _validated(Policy, document, where)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise WeighbridgeError(f"{path}: no such file")
    return path


def _validated(model: type[Model], document: dict[str, Any], path: object) -> Model:
    version = document.get("schema_version")
    if type(version) is int and version > model.model_fields["schema_version"].default:
        raise WeighbridgeError(f"{path}: schema version {version} needs a newer Weighbridge")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        keys = KEYS if model is Policy else []
        problems = "; ".join(_problem(each, keys) for each in error.errors()[:_PROBLEMS_SHOWN])
        raise WeighbridgeError(f"{path}: not a valid {model.__name__.lower()}: {problems}") from error


def _problem(error: Any, keys: list[str]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return ": ".join(filter(None, (key, error["msg"].removeprefix("Value error, "))))
    guesses = get_close_matches(str(error["loc"][-1]), keys, n=1, cutoff=0.5)
    if guesses == [error["loc"][-1]]:
        return f"the key {key} is in the wrong table"
    return f"unknown key {key}" + (f" (did you mean {guesses[0]}?)" if guesses else "")
