"""Servers read a model's config through transformers. This asks the installed one what it makes of it."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import transformers

from weighbridge.formats.common.settings import without_quantization
from weighbridge.inference.architecture import build_config, build_model
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, Severity, WeighbridgeError
from weighbridge.runtimes.engines.interface import DryLoad, cause_of
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers.worker import silenced

_TRIAL = "config tried"


def try_config(stored: Stored, server: str, own_types: Collection[str]) -> DryLoad:
    """`own_types` are the model types whose configs the server reads with code of its own."""
    config = without_quantization(stored.source.config)
    if not config:  # another rule reports that
        return DryLoad(None)
    release, model_type = f"transformers {transformers.__version__}", config.get("model_type")
    has_other_reader = str(model_type) in own_types or "AutoConfig" in str(config.get("auto_map"))

    def rejected(cause: str) -> DryLoad:
        message = f"the loader reads the config through transformers, which rejects it [{server}]"
        severity: Severity = "warning" if has_other_reader else "error"
        fix = "Correct it, or restore the original model's config."
        if has_other_reader:
            fix += " The loader has other code for this model's config, which may accept it."
        file = stored.source.config_file
        finding = Finding("config-rejected", severity, message, file, found=cause, fix=fix)
        return DryLoad(release, [finding], trial=_TRIAL)

    if not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if has_other_reader:
            return DryLoad(None)
        if not model_type or _names_known_class(config):
            return rejected(f"no model has the model_type {json.dumps(model_type)}")
        return DryLoad.untried(f"{release} has no model of type {model_type!r}")
    with silenced():
        try:
            completed = _completed(config, build_config(json.dumps(config)).to_dict())
        except WeighbridgeError as error:
            return rejected(cause_of(error.__cause__ or error))
        try:
            build_model(build_config(json.dumps(config)))
        except WeighbridgeError as error:
            if _builds_by_default(model_type):
                return rejected(cause_of(error.__cause__ or error))
    return DryLoad(release, trial=_TRIAL, config=None if has_other_reader else completed)


def _names_known_class(config: Json) -> bool:
    """Then the type is mistyped, and not just newer than this transformers."""
    classes = config.get("architectures")
    return isinstance(classes, list) and any(name in dir(transformers) for name in classes)


def _builds_by_default(model_type: str) -> bool:
    """If not, the type needs a library that is not installed, or has no model of its own."""
    with suppress(WeighbridgeError):
        return build_model(build_config(json.dumps({"model_type": model_type}))) is not None
    return False


def _completed(stated: Json, loaded: dict[str, Any]) -> Json:
    """With the sizes and counts that the config's class fills in."""
    filled = {key: value for key, value in loaded.items() if type(value) is int and stated.get(key) is None}
    sections = {
        key: _completed(section, loaded[key])
        for key, section in stated.items()
        if isinstance(section, dict) and isinstance(loaded.get(key), dict)
    }
    return stated | filled | sections
