"""Whether two configs describe the same computation."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from weighbridge.families import Family, family_of
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import Finding, Severity, WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.storage.inventory import CONFIG
from weighbridge.verifiers.alignment import Items, embedding_like, head_of
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge

# These enter the forward pass of most models. A config class of transformers names the others.
_COMPUTING_KEYS = (
    "attention_multiplier",
    "attn_logit_softcapping",
    "embedding_multiplier",
    "final_logit_softcapping",
    "head_dim",
    "hidden_act",
    "hidden_activation",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "layer_types",
    "logit_scale",
    "logits_scaling",
    "n_group",
    "norm_topk_prob",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rms_norm_eps",
    "routed_scaling_factor",
    "scoring_func",
    "sliding_window",
    "topk_group",
    "topk_method",
)
# Settings for training, saving and generating, which no logit depends on.
_INCIDENTAL = re.compile(
    r"_.*|(torch_)?dtype|transformers_version|(bos|eos|pad|sep)_token_id|use_cache|cache_implementation"
    r"|.*(dropout|pdrop|layerdrop|aux_loss|z_loss|jitter|initializer).*|init_std|pretraining_tp|summary_.*"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|id2label|label2id|problem_type"
    r"|chunk_size_feed_forward|max_window_layers|max_position_embeddings|auto_map"
)
_MOST_LAYERS = 100_000
_TIE = "tie_word_embeddings"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
# transformers saves these again under their newer names.
_ROPE_ALIASES = {"mrope": "default", "su": "longrope"}
_ROPE_DEFAULTS = {"rope_theta": 10_000, "partial_rotary_factor": 1}
_SCALED_BY_CONTEXT = ("dynamic", "yarn", "longrope")


def compare_configs(
    checkpoint: Checkpoint, reference: Checkpoint, ours: Items, theirs: Items
) -> Iterator[Verdict]:
    for key, values in changed_settings(checkpoint.config, reference.config).items():
        if key != _TIE or _tie_matters(family_of(checkpoint.config), bool(values[1]), ours, theirs):
            yield Verdict(None, findings=(config_changed(key, values, "error"),))
    found, wanted = checkpoint.unknown_settings, reference.unknown_settings
    for key in sorted({key for key, _ in found.items() ^ wanted.items()}):
        message = "a quantization setting that is not understood differs from the reference's"
        values = (side.get(key, "none")[:80] for side in (wanted, found))
        finding = Finding("setting-unknown", "warning", message, None, key, *values)
        yield Verdict(Fidelity.LOSSY, findings=(finding,))


def config_changed(key: str, values: tuple[Any, Any], severity: Severity) -> Finding:
    message = "a setting that the model computes with differs from the reference's"
    expected, found = (repr(each)[:80] for each in values)
    fix = "Restore it, or compare with a reference that has it too."
    return Finding("config-changed", severity, message, CONFIG, key, expected, found, fix)


def changed_settings(config: Json, reference: Json) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs, with the reference's value and then the config's."""
    configs = config, reference
    if not all(configs):
        return {}
    found, wanted = map(_settings, configs)
    # Importing transformers takes seconds, so only configs that differ pay for it.
    if _essence(configs[0]) != _essence(configs[1]) and (filled := _with_defaults(configs)):
        configs, (found, wanted) = (filled[0][0], filled[1][0]), (_settings(*each) for each in filled)
    changes = {key: (wanted[key], found[key]) for key in wanted if found.get(key, wanted[key]) != wanted[key]}
    if "rope_scaling" in found.keys() & wanted.keys() and "rope_scaling" not in changes:
        lone = (key for key in sorted(found.keys() ^ wanted.keys()) if key.startswith("rope_scaling."))
        changes |= {key: (wanted.get(key), found.get(key)) for key in lone}
    is_tied, was_tied = (config.get(_TIE, text_config(config).get(_TIE)) for config in configs)
    if None not in (is_tied, was_tied) and is_tied != was_tied:
        changes[_TIE] = was_tied, is_tied
    return changes


def _essence(config: Json) -> Json:
    """Without the incidental settings. Of the tie, only whether it is stated."""
    return {
        key: _essence(value) if isinstance(value, dict) else key == _TIE or value
        for key, value in config.items()
        if not _INCIDENTAL.fullmatch(key)
    }


def _with_defaults(configs: tuple[Json, Json]) -> list[tuple[Json, Json]] | None:
    """Each config as transformers completes it, and the settings of its class. None if it cannot."""
    if any(map(_is_absurd, configs)):
        return None
    from weighbridge.inference.architecture import model_config

    try:
        built = [model_config(config, CONFIG) for config in configs]
    except WeighbridgeError:
        return None
    return [(config.to_dict(), dict(_declared(config))) for config in built]


def _is_absurd(config: Json) -> bool:
    """Config classes build a list with an entry for each layer or label."""
    return any(
        _is_absurd(value)
        if isinstance(value, dict)
        else type(value) is int and value > _MOST_LAYERS and ("layer" in key or "label" in key)
        for key, value in config.items()
    )


def _declared(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    stated = config.to_dict()
    for name in (*(field.name for field in dataclasses.fields(config)), "per_layer_config"):
        if name != "per_layer_config" and dataclasses.is_dataclass(part := vars(config).get(name)):
            yield from _declared(part, "" if name == "text_config" else f"{prefix}{name}.")
        elif not (
            _INCIDENTAL.fullmatch(name) or name in (_TIE, "architectures", *(() if prefix else _ROPE_KEYS))
        ):
            value = stated.get(name)
            yield prefix + name, list(value) if isinstance(value, tuple) else value


def _settings(config: Json, declared: Json | None = None) -> Json:
    """A setting that is null counts, since it turns a window or a cap off."""
    section = text_config(config)
    settings = {key: section[key] for key in _COMPUTING_KEYS if key in section} | (declared or {})
    if section.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    for key in ("head_dim", "num_key_value_heads", "layer_types"):  # null stands for a derived value
        if settings.get(key, 0) is None:
            del settings[key]
    if "model_type" not in config:
        return settings
    settings["model_type"] = config["model_type"]
    if classes := config.get("architectures"):
        settings["architectures"] = str(classes).lower()
    return settings | _rope(section)


def _rope(section: Json) -> Json:
    """In one spelling: transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    rope = section.get("rope_parameters") or section.get("rope_scaling") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return {"rope_parameters": rope}  # one set for each type of layer
    rope = {key: value for key, value in rope.items() if value is not None}
    names = rope.pop("rope_type", None), rope.pop("type", None)
    kind = str(names[0] or names[1] or "default")
    settings = {key: rope.pop(key, section.get(key) or usual) for key, usual in _ROPE_DEFAULTS.items()}
    settings |= {f"rope_scaling.{key}": value for key, value in rope.items()}
    settings["rope_scaling"] = _ROPE_ALIASES.get(kind, kind)
    if settings["rope_scaling"] in _SCALED_BY_CONTEXT:
        settings["max_position_embeddings"] = section.get("max_position_embeddings")
    return settings


def _tie_matters(family: Family, tied: bool, ours: Items, theirs: Items) -> bool:
    """Loaders ignore the stored head of a tied model, and make up the missing head of an untied one."""
    head = head_of(ours)
    if head is None or not tied:
        return head is None and not tied and head_of(theirs) is None
    embedding = embedding_like(family, ours, ours[head].shape)
    return embedding is not None and not judge(Pair(head, ours[head], ours[embedding])).fidelity
