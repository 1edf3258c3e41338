"""A model's config from GGUF's keys, and the keys from a config.

Both sides are reduced to an `Effect`, which holds every setting that the family computes with. So a config
from elsewhere can lend a file its spelling, and can never hide a setting that the file has lost.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from weighbridge.families import family_of
from weighbridge.families.gguf import GgufEntry, entry_for_architecture, gguf_entries
from weighbridge.formats.gguf import rope
from weighbridge.formats.gguf.keys import Keys, as_float32
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, RefusedError, UnsupportedError, damaged
from weighbridge.ir.tensor import Tensor
from weighbridge.storage.containers.gguf import GgufFile, Metadata

TIE = "tie_word_embeddings"
ARCHITECTURE = "general.architecture"
LAYERS, HEAD_DIM = "num_hidden_layers", "head_dim"
_HEADS, _KV_HEADS, _CONTEXT = "num_attention_heads", "num_key_value_heads", "max_position_embeddings"
_WINDOW, _KINDS, _QUERY_SCALAR = "sliding_window", "layer_types", "query_pre_attn_scalar"
_WINDOW_KEY, _PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"
_CAUSAL_KEY = "attention.causal"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
_OPTIONAL_FLOATS = ("attn_logit_softcapping", "final_logit_softcapping")
_FLOATS = ("rms_norm_eps", *_OPTIONAL_FLOATS)
# Well above llama.cpp's own limits. Each layer and expert is walked.
_MOST = {LAYERS: 4096, HEAD_DIM: 1 << 16} | dict.fromkeys(_EXPERT_COUNTS, 4096)
_MOST_OF_OTHERS = 1 << 31


@dataclass(frozen=True)
class Effect:
    entry: GgufEntry
    settings: Json
    rope: rope.Rope
    # A sliding window that the model has, and llama.cpp does not apply.
    ignored_window: int | None = None

    @property
    def experts(self) -> int:
        return next((self.settings[key] for key in _EXPERT_COUNTS if key in self.settings), 0)

    def has_bias(self, name: str) -> bool:
        switches = (key for key, names in self.entry.biases.items() if name in names)
        return any(key == "always" or self.settings[key] for key in switches)

    def notes(self) -> list[Finding]:
        if not self.ignored_window or self.ignored_window >= self.settings[_CONTEXT]:
            return []
        message = (
            "llama.cpp does not apply this model's sliding window, so it computes longer texts otherwise"
        )
        fix = f"Run it with --ctx-size {self.ignored_window} or less."
        return [Finding("window-ignored", "warning", message, found=f"{self.ignored_window} tokens", fix=fix)]


def stored_entry(metadata: Metadata, file: str) -> GgufEntry:
    kind, architecture = str(metadata.get("general.type", "model")), metadata.get(ARCHITECTURE)
    if kind != "model":
        raise UnsupportedError(f"{file}: this GGUF file holds a {kind[:40]!r}, not a whole model")
    if not isinstance(architecture, str):
        message = "the file does not name its architecture"
        raise damaged("config-invalid", message, file=file, tensor=ARCHITECTURE, fix="Convert it again.")
    experts = Keys(metadata, architecture, file).size("expert_count", 0, least=0)
    if entry := entry_for_architecture(architecture, experts > 0):
        return entry
    known = ", ".join(dict.fromkeys(entry.architecture for entry in gguf_entries().values()))
    raise UnsupportedError(
        f"{file}: the GGUF architecture {architecture[:60]!r} is not supported, since how its tensors were "
        f"changed is not known. Weighbridge reads {known}."
    )


def stored_effect(content: GgufFile, entry: GgufEntry, keys: Keys) -> Effect:
    """What llama.cpp makes of the file."""
    settings = dict(entry.fixed)
    heads, hidden = keys.size("attention.head_count"), keys.size("embedding_length")
    tokens = content.metadata.get("tokenizer.ggml.tokens")
    assumed = entry.unstated | {_KV_HEADS: heads, HEAD_DIM: max(hidden // heads, 1)}
    for key, name in entry.keys.items():
        if name == "vocab_size" and isinstance(tokens, list) and tokens:
            keys.ignore(key)
            value: Any = len(tokens)
        elif name in _OPTIONAL_FLOATS:
            value = keys.number(key, assumed.get(name, 0.0)) or None
        elif name in _FLOATS:
            value = keys.number(key)
        else:
            value = keys.size(key, assumed.get(name), most=_MOST.get(name, _MOST_OF_OTHERS))
        if settings.setdefault(name, value) != value:
            raise keys.invalid(key, f"{settings[name]}, as its sibling key has it")
    keys.allow({"expert_count": 0, "expert_used_count": 0})
    causal = keys.take(_CAUSAL_KEY)
    if causal is not None and not isinstance(causal, bool | np.bool_):
        raise keys.invalid(_CAUSAL_KEY, "a boolean")
    if causal is not None and not causal:
        raise UnsupportedError(f"{keys.file}: {_CAUSAL_KEY} is false, and only causal models are supported")
    for switch, names in entry.biases.items():
        if switch != "always":
            settings[switch] = any(f"blk.0.{name}.bias" in content.tensors for name in names)
    settings[TIE] = entry.head == "tied" or (
        entry.head == "either" and "output.weight" not in content.tensors
    )
    window = keys.size(_WINDOW_KEY, entry.unstated.get(_WINDOW, 0), least=0) or None
    if entry.window_period:
        settings |= _windows(window, _stored_kinds(keys, entry.window_period, settings[LAYERS]))
    if entry.wide_query_layers:
        is_wide = settings[LAYERS] == entry.wide_query_layers
        settings[_QUERY_SCALAR] = hidden // heads if is_wide else settings[HEAD_DIM]
    turning = rope.stored_rope(keys, content.tensors, entry, settings[HEAD_DIM], settings[_CONTEXT])
    return Effect(entry, settings, turning, None if entry.window_period else window)


def stated_effect(config: Json) -> Effect:
    """What transformers makes of a config whose model type has an entry."""
    entry = gguf_entries()[config["model_type"]]
    try:
        return _stated_effect(config, entry)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise RefusedError(f"GGUF needs a setting that the config lacks or misstates: {error}") from error


def _stated_effect(config: Json, entry: GgufEntry) -> Effect:
    values = entry.fixed | entry.defaults | config
    values[_KV_HEADS] = values.get(_KV_HEADS) or values[_HEADS]
    values[HEAD_DIM] = values.get(HEAD_DIM) or values["hidden_size"] // values[_HEADS]
    values |= dict.fromkeys(_EXPERT_COUNTS, next(filter(None, map(values.get, _EXPERT_COUNTS)), None))
    # A setting that is off may be null.
    settings = {key: values[key] or type(fixed)() for key, fixed in entry.fixed.items()}
    for name in entry.keys.values():
        value = values.get(name)
        if name in _FLOATS and (value is not None or name not in _OPTIONAL_FLOATS):
            value = as_float32(values[name] + 0)
        elif name not in _FLOATS and not (
            type(value) is int and 0 < value <= _MOST.get(name, _MOST_OF_OTHERS)
        ):
            raise ValueError(f"{name} is {value!r}")
        settings[name] = value
    settings |= {key: bool(values.get(key)) for key in (TIE, *entry.biases) if key != "always"}
    window = values.get(_WINDOW) if values.get("use_sliding_window", True) else None
    window = int(window) if window else None
    if entry.window_period:
        period = values.get("sliding_window_pattern") or entry.window_period
        settings |= _windows(window, values.get(_KINDS) or _periodic(period, settings[LAYERS]))
    if entry.wide_query_layers:
        settings[_QUERY_SCALAR] = values[_QUERY_SCALAR]
    turning = rope.stated_rope(config, entry, settings[HEAD_DIM], settings[_CONTEXT])
    return Effect(entry, settings, turning, None if entry.window_period else window)


def config_of(stored: Effect, metadata: Metadata, dtype: str) -> Json:
    entry, settings = stored.entry, stored.settings
    config: Json = {"model_type": entry.model_type}
    config |= {"architectures": [family_of(config).entry.architecture], "dtype": dtype} | settings
    config |= _rope_settings(stored)
    config.pop("use_bidirectional_attention", None)  # off is null in Gemma 2's class, and false in Gemma 3's
    if stored.ignored_window and entry.model_type == "phi3":
        config[_WINDOW] = stored.ignored_window
    if entry.window_period and not settings[_WINDOW]:  # transformers builds that mask all the same
        config[_WINDOW] = settings[_CONTEXT]
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        is_token = isinstance(token, np.integer) and 0 <= token < settings["vocab_size"]
        config[f"{ours}_token_id"] = int(token or 0) if is_token else None
    return config


def in_spelling_of(known: Json, stored: Effect) -> tuple[Json, Effect, list[str]] | None:
    """Another config of this model with the file's settings in it, its effect, and the keys that changed.

    None if it is the config of another kind of model.
    """
    entry = gguf_entries().get(str(known.get("model_type")))
    if entry is None or entry.layer != stored.entry.layer or entry.architecture != stored.entry.architecture:
        return None
    try:
        stated = stated_effect(known)
    except RefusedError:
        return None
    changes = {
        key: value for key, value in stored.settings.items() if stated.settings.get(key, False) != value
    }
    if changes.keys() - stated.settings.keys():
        return None
    if count := next(filter(None, map(changes.get, _EXPERT_COUNTS)), None):
        changes |= {key: count for key in _EXPERT_COUNTS if key in known}
    if not stated.rope.acts_like(stored.rope):
        known = {key: value for key, value in known.items() if key not in rope.CONFIG_KEYS}
        changes |= _rope_settings(stored)
    return known | changes, stated, list(changes)


def model_content(stated: Effect) -> tuple[Metadata, dict[str, Tensor]]:
    """The model's keys, and RoPE's tensors. Refuses a model that llama.cpp would compute otherwise."""
    entry, settings = stated.entry, stated.settings
    if objection := rope.rope_objection(stated.rope, entry, settings[HEAD_DIM]):
        raise RefusedError(f"llama.cpp has no {objection} for {entry.model_type}, and would run without it")
    if not entry.loads_heads(settings):
        raise RefusedError(
            f"llama.cpp would not load this {entry.model_type}: its {HEAD_DIM} of {settings[HEAD_DIM]} is "
            "not the hidden size over the heads"
        )
    keys, tensors = rope.rope_content(stated.rope)
    keys = {key: settings[name] for key, name in entry.keys.items() if settings[name] is not None} | keys
    if entry.window_period:
        periods = (entry.window_period, *range(1, settings[LAYERS] + 2))
        fitting = (each for each in periods if _periodic(each, settings[LAYERS]) == settings[_KINDS])
        period = next(fitting, entry.window_period)
        keys[_WINDOW_KEY] = settings[_WINDOW] or settings[_CONTEXT]
        keys |= {_PATTERN_KEY: period} if period != entry.window_period else {}
    elif entry.model_type == "phi3":
        keys[_WINDOW_KEY] = stated.ignored_window or 0
    typed = {int: np.uint32, float: np.float32, str: str}
    try:
        metadata = {f"{entry.architecture}.{key}": typed[type(value)](value) for key, value in keys.items()}
    except (KeyError, OverflowError) as error:
        raise RefusedError(f"a setting of the config does not fit GGUF's keys: {error}") from error
    stored = stored_effect(
        GgufFile(metadata, tensors), entry, Keys(metadata, entry.architecture, "config.json")
    )
    for key, value in settings.items():
        if key != TIE and key not in entry.biases and stored.settings[key] != value:
            raise RefusedError(
                f"GGUF cannot state {key} = {str(value)[:120]} for {entry.model_type}: llama.cpp would run "
                f"the model with {str(stored.settings[key])[:120]}"
            )
    return {ARCHITECTURE: entry.architecture, "general.type": "model"} | metadata, tensors


def _rope_settings(effect: Effect) -> Json:
    return rope.rope_settings(effect.rope, effect.entry, effect.settings[HEAD_DIM], effect.settings[_CONTEXT])


def _periodic(period: int, layers: int) -> list[str]:
    return [_FULL if period and (layer + 1) % period == 0 else _SLIDING for layer in range(layers)]


def _stored_kinds(keys: Keys, period: int, layers: int) -> list[str]:
    # For these architectures llama.cpp reads only a period, and passes over a flag for each layer.
    if isinstance(keys.take(_PATTERN_KEY), np.ndarray):
        return _periodic(period, layers)
    return _periodic(keys.size(_PATTERN_KEY, period, least=0), layers)


def _windows(window: int | None, kinds: list[str]) -> Json:
    slides = window and _SLIDING in kinds
    return {_WINDOW: window if slides else None, _KINDS: list(kinds) if slides else [_FULL] * len(kinds)}
