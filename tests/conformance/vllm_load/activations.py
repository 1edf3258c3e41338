"""Builds a model with other activations than its own, to learn which of them vLLM's class heeds."""

import json
from pathlib import Path

from tests.conformance.vllm_load.load import configured

_KEYS = ("hidden_activation", "hidden_act", "activation_function", "mlp_hidden_act")
_COMMON = ("gelu", "gelu_pytorch_tanh", "relu", "relu2", "silu", "swish")


def activations_of(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    decoder = config.get("text_config") or config
    key = next((key for key in _KEYS if key in decoder), None)
    if key is None:
        return {}

    def built(name):
        return _modules(folder, {key: name} if decoder is config else {"text_config": {key: name}})

    own, refused, ignored = built(decoder[key]), [], []
    for name in (name for name in _COMMON if name != decoder[key]):
        try:
            if built(name) == own and decoder[key] == "silu" and name != "swish":
                ignored.append(name)
        except Exception:  # each class refuses in its own way
            refused.append(name)
    facts = {"activation_key": key, "refused_activations": refused, "ignored_activations": ignored}
    return facts if refused or ignored else {}


def _modules(folder, overrides):
    """Each module's type, with whatever it holds that may be an activation."""
    with configured(folder, hf_overrides=overrides) as (config, loader):
        return [
            (type(module).__name__, [repr(value) for key, value in vars(module).items() if "act" in key])
            for module in loader.create_model(config, config.model_config).modules()
        ]
