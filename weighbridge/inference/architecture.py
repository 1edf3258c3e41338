"""A checkpoint's config as a transformers model that has no weights yet."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError
from weighbridge.storage.inventory import CONFIG

# Through these keys a config can name code on the Hub.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map")
# Building a config or a model takes a step for each of these.
_MOST = {"layer": 10_000, "expert": 100_000, "label": 100_000}


def model_config(config: Json, label: str) -> Any:
    """The transformers config that a JSON one describes. Only transformers' own classes are used."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise WeighbridgeError(
            f"{label}: no config names the model's type, so it cannot be run. "
            "Put its config.json beside the weights, or name its base model with --base."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{label}: transformers {transformers.__version__} has no model of type {model_type!r}, "
            "and a checkpoint's own code is never run. A newer transformers may have it."
        )
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(without_code(config))
    except Exception as error:  # each config class validates in its own way
        raise WeighbridgeError(f"{label}: transformers rejects the config: {error}") from error


def model_class(config: Any, label: str) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if isinstance(name, str) else None
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and named.can_generate() and named.config_class is type(config):  # type: ignore[union-attr]
            return named
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise UnsupportedError(f"{label}: a model of type {config.model_type!r} does not generate text")


def build_config(text: str) -> Any:
    if _is_absurd(config := json.loads(text)):
        raise WeighbridgeError("the model would be absurdly large")
    return model_config(config, CONFIG)


def _is_absurd(config: Json) -> bool:
    return any(
        _is_absurd(value)
        if isinstance(value, dict)
        else type(value) is int
        and "size" not in key
        and any(word in key and value > most for word, most in _MOST.items())
        for key, value in config.items()
    )


def build_model(config: Any) -> Any:
    """Without weights. Building may change the config."""
    try:
        with torch.device("meta"):
            for name in config.architectures or ():
                if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
                    return getattr(transformers, name)(config)
            with suppress(UnsupportedError):
                return model_class(config, CONFIG)(config)
            return transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # each model class fails in its own way
        raise WeighbridgeError("the model cannot be built") from error


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers, such as rotary frequencies, have their real values."""
    label = checkpoint.origin.label
    config = model_config(checkpoint.config, label)
    architecture = model_class(config, label)
    try:
        with _parameters_on_meta():
            model = architecture._from_config(config, dtype=dtype)
    except Exception as error:
        raise WeighbridgeError(f"{label}: transformers cannot build the config's model: {error}") from error
    return model.eval().requires_grad_(False)


def without_code(value: Any) -> Any:
    """Without the keys that name code, and with transformers' spelling of infinity undone."""
    if isinstance(value, list):
        return [without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {
        key: without_code(item) for key, item in value.items() if not key.lstrip("_").startswith(_CODE_KEYS)
    }


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    builder = threading.current_thread()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.current_thread() is not builder:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    # torch uses what the hook returns, though its annotation says None.
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
