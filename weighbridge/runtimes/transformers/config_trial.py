"""Servers read a model's config through transformers. This asks the installed one what it makes of it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import transformers

from weighbridge.families import family_of
from weighbridge.formats.common.settings import without_quantization
from weighbridge.inference.architecture import build_config, build_model
from weighbridge.ir.checkpoint import Json, with_text_sections
from weighbridge.ir.findings import Finding, Severity, WeighbridgeError
from weighbridge.runtimes.common.servers import Server, class_of
from weighbridge.runtimes.engines.interface import BuiltModel, DryLoad, cause_of
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers.worker import silenced
from weighbridge.storage.inventory import code_file

_TRIAL = "config tried"
_RESTORE = "Correct it, or restore the original model's config."


def try_config(stored: Stored, server: Server, server_release: str) -> DryLoad:
    config, file = without_quantization(stored.source.config), stored.source.config_file
    if not config:  # another rule reports that
        return DryLoad(None)
    release, model_type = f"transformers {transformers.__version__}", config.get("model_type")
    has_other_reader = str(model_type) in server.config_types or _brings(stored, "AutoConfig")

    def rejected(cause: str) -> DryLoad:
        message = f"the loader reads the config through transformers, which rejects it [{server_release}]"
        severity: Severity = "warning" if has_other_reader else "error"
        fix = _RESTORE
        if has_other_reader:
            fix += " The loader or the checkpoint has other code for this config, which may accept it."
        finding = Finding("config-rejected", severity, message, file, found=cause, fix=fix)
        return DryLoad(release, [finding], trial=_TRIAL)

    if not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if has_other_reader or "AutoConfig" in str(config.get("auto_map")):
            return DryLoad(None)
        if not model_type or _named_class(config):  # then the type is mistyped, and not just newer
            return rejected(f"no model has the model_type {json.dumps(model_type)}")
        return DryLoad.untried(f"{release} has no model of type {model_type!r}")
    if server.has_own_code(config):
        config = with_text_sections(config, _with_harmless_padding)
    with silenced():
        try:
            completed = _completed(config, build_config(json.dumps(config)).to_dict())
        except WeighbridgeError as error:
            return rejected(cause_of(error.__cause__ or error))
        shapes = {}
        try:
            model = build_model(build_config(json.dumps(config)))
            shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        except WeighbridgeError as error:
            if _builds_by_default(model_type):
                return rejected(cause_of(error.__cause__ or error))
        findings = [
            Finding("loader-limit", severity, f"{message} [{server_release}]", file, "architectures", fix=fix)
            for severity, message, fix in _class_faults(stored, config, server)
        ]
    return DryLoad(release, findings, trial=_TRIAL, model=BuiltModel(completed, shapes, not has_other_reader))


def _class_faults(stored: Stored, config: Json, server: Server) -> Iterator[tuple[Severity, str, str]]:
    """A server chooses its code by `architectures`, where transformers goes by `model_type`."""
    name, named, model_type = class_of(config), _named_class(config), config["model_type"]
    family = family_of(config)
    if name is None:
        return
    if name not in server.classes and server.falls_back_by_class and not _brings(stored, "AutoModel"):
        if name not in dir(transformers):
            yield "error", f"neither the loader nor transformers has the class {name}", _RESTORE
        elif named is not None and not named.is_backend_compatible():
            message = f"the loader lacks the class {name}, and cannot run that of transformers"
            yield "error", message, "Serve it with transformers."
    elif server.has_own_code(config) and named and name != family.entry.architecture:
        if (its_type := named.config_class.model_type) == model_type:
            return
        is_alike = family.may_be_built_like(family_of({"model_type": its_type}))
        message = f"the loader runs this {model_type} model with its code for {its_type}"
        yield "warning" if is_alike or "auto_map" in config else "error", message, _RESTORE


def _named_class(config: Json) -> Any:
    """None unless transformers has it, and the libraries that it needs."""
    with suppress(ImportError):
        named = getattr(transformers, class_of(config) or "", None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    return None


def _brings(stored: Stored, auto_class: str) -> bool:
    """Whether the checkpoint has code of its own for this class, for a server that is told to trust it."""
    classes = stored.source.config.get("auto_map")
    target = classes.get(auto_class) if isinstance(classes, dict) else None
    return isinstance(target, str) and code_file(target) in (None, *stored.source.files)


def _with_harmless_padding(section: Json) -> Json:
    """Only transformers' own embedding refuses a padding token past the vocabulary."""
    return section | {"pad_token_id": 0} if type(section.get("pad_token_id")) is int else section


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
