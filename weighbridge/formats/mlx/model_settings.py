"""A model's settings as transformers reads them and as mlx-lm does, and a config on which the two agree."""

from dataclasses import dataclass
from typing import Any

from weighbridge.families import family_of
from weighbridge.families.mlx import DERIVED, REQUIRED, MlxEntry
from weighbridge.families.sizes import count
from weighbridge.formats.common.settings import Settings
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.findings import CheckpointError
from weighbridge.storage.inventory import CONFIG

TIE = "tie_word_embeddings"
SCALING = "rope_scaling"
_NESTED, _BASE, _SHARE = "rope_parameters", "rope_theta", "partial_rotary_factor"
_LOCAL_BASE, _CONTEXT = "rope_local_base_freq", "max_position_embeddings"
_ORIGINAL = "original_max_position_embeddings"
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
_ROPE_ALIASES = {"su": "longrope", "mrope": "default"}
# The parameters of each kind that both apply.
_ROPE_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", "beta_fast", "beta_slow", _ORIGINAL),
    "longrope": ("short_factor", "long_factor"),
}
# mlx-lm ignores these, or has another formula for them.
_UNAPPLIED_ROPE_KEYS = ("attention_factor", "mscale", "mscale_all_dim")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_YARN_CONTEXT = 4096


@dataclass(frozen=True, slots=True)
class Mismatch:
    """`applied` is REQUIRED where mlx-lm stops for want of the key."""

    key: str
    stated: Any
    applied: Any

    def __str__(self) -> str:
        return f"{self.key} is {repr(self.stated)[:80]}, and mlx-lm computes with {repr(self.applied)[:80]}"


def mismatches(config: Json, entry: MlxEntry) -> list[Mismatch]:
    """The settings in which mlx-lm builds another model than transformers, or none at all."""
    stated, applied = _stated(config, entry), _applied(config, entry)
    return [
        Mismatch(key, stated.get(key), value)
        for key, value in applied.items()
        if (value == REQUIRED or (key in stated and (stated[key] or None) != (value or None)))
        and not (key == _CONTEXT and value != REQUIRED and not _depends_on_context(stated))
    ]


def spelled(config: Json, entry: MlxEntry) -> Json:
    """With the keys added that mlx-lm needs. It means the same to transformers, which keeps its own."""
    stated, section = _stated(config, entry), text_config(config)
    keys = {each.key for each in mismatches(config, entry)} | ({_BASE} - section.keys())
    added = {key: stated[key] for key in entry.reads if key in keys and stated.get(key) is not None}
    scaling = stated[SCALING] if stated[SCALING] and stated[SCALING]["type"] in entry.ropes else None
    if scaling and (SCALING in keys or not section.get(SCALING)):
        added[SCALING] = _scaling_section(section, entry) | scaling | {"rope_type": scaling["type"]}
    if entry.rope_parameters == "only":
        rope = {key: added.pop(key) for key in (_BASE, _SHARE) if key in added} | added.pop(SCALING, {})
        if keys & {_SHARE, SCALING} or _applied(config, entry)[_BASE] != stated[_BASE]:
            whole = {"rope_type": "default", _BASE: stated[_BASE], _SHARE: stated[_SHARE]}
            added[_NESTED] = _mapping(section, _NESTED) | whole | rope
    outer = {key: added.pop(key) for key in entry.outer if key in added}
    return (config | added if section is config else config | {"text_config": section | added}) | outer


def in_spelling_of(original: Json, config: Json, entry: MlxEntry) -> Json:
    """`original` if `config` is just what `spelled` makes of it, so that equal models have equal configs."""
    try:
        is_same = original.get("model_type") == entry.model_type and spelled(original, entry) == config
    except CheckpointError:  # the comparison names it
        return config
    return original if is_same else config


def approximations(config: Json, entry: MlxEntry) -> list[str]:
    """How mlx-lm departs from the model where no config helps, and published models live with it."""
    stated, found = _stated(config, entry), []
    window, scaling = count(stated, "sliding_window"), stated[SCALING] or {}
    has_window = window and stated.get("use_sliding_window", True) and "sliding_window" not in entry.reads
    if has_window and window < count(stated, _CONTEXT):
        found.append(f"mlx-lm applies no sliding window here, so results differ after {window:,} tokens")
    if scaling.get("short_factor") != scaling.get("long_factor"):
        found.append("mlx-lm applies RoPE's long_factor to short texts too, in place of short_factor")
    if (
        scaling.get("type") == "yarn"
        and _scaling_section(text_config(config), entry).get("truncate") is False
    ):
        found.append("mlx-lm rounds YaRN's bounds although truncate is false, which moves a few frequencies")
    return found


def _stated(config: Json, entry: MlxEntry) -> Json:
    section = text_config(config)
    given = {key: value for key, value in section.items() if value is not None or key.endswith("softcapping")}
    stated = {"head_dim": DERIVED, "num_key_value_heads": DERIVED} | entry.defaults | given
    if section.get("sliding_window", 0) is None:
        stated.pop("sliding_window", None)
    if experts := count(section, *_EXPERT_COUNTS):
        stated |= dict.fromkeys(_EXPERT_COUNTS, experts)
    # Only mlx-lm knows this key.
    stated |= {"rope_traditional": False, TIE: bool(family_of(config).ties_head)}
    nested, rope = _mapping(section, _NESTED), _scaling_section(section, entry)
    if "full_attention" in nested:
        local = _mapping(nested, "sliding_attention")
        stated |= {_LOCAL_BASE: local[_BASE]} if _BASE in local else {}
    stated |= {key: rope[key] for key in (_BASE, _SHARE) if rope.get(key) is not None}
    original = section.get(_ORIGINAL) or rope.get(_ORIGINAL) or stated.get(_CONTEXT)
    stated[SCALING] = _scaling(rope | {_ORIGINAL: original}, _UNAPPLIED_ROPE_KEYS)
    stated |= {_ORIGINAL: rope[_ORIGINAL]} if _ORIGINAL in rope and _ORIGINAL not in given else {}
    if entry.period and (kinds := Settings(section, CONFIG, "config").names("layer_types")):
        stated[entry.period] = _period(kinds)
    return _with_derived(stated)


def _applied(config: Json, entry: MlxEntry) -> Json:
    section = text_config(config)
    nested, rope = _mapping(section, _NESTED), _mapping(section, SCALING)
    given = {key: value for key, value in section.items() if key not in entry.outer}
    given |= {key: config[key] for key in entry.outer if key in config}
    if entry.rope_parameters == "only" and (nested or _NESTED not in section):
        given = {key: value for key, value in given.items() if key not in (_BASE, _SHARE)}
        given, rope = given | {key: nested[key] for key in (_BASE, _SHARE) if key in nested}, nested
    elif entry.rope_parameters == "second":
        given, rope = given | {_BASE: given.get(_BASE) or nested.get(_BASE)}, rope or nested
    applied = dict(entry.fixed)
    for key, unstated in entry.reads.items():
        value = given.get(key, unstated)
        applied[key] = value if value is not None else unstated if unstated in (DERIVED, 0) else REQUIRED
    scaling = _scaling({_ORIGINAL: _YARN_CONTEXT} | rope, ())
    # Phi-3's class looks for the kind under its old key alone.
    if scaling and scaling["type"] == "longrope" and "type" not in rope:
        applied[SCALING] = REQUIRED
    else:
        applied[SCALING] = scaling if scaling and scaling["type"] in entry.ropes else None
    if entry.head in ("tied", "stored"):
        applied[TIE] = entry.head == "tied"
    if entry.period and count(applied, entry.period) > count(applied, "num_hidden_layers") > 0:
        applied[entry.period] = "a period within the model's layers"
    return _with_derived(applied)


def _mapping(section: Json, key: str) -> Json:
    return dict(Settings(section, CONFIG, "config").section(key).values)


def _scaling_section(section: Json, entry: MlxEntry) -> Json:
    """The RoPE parameters that transformers gives the layers with full attention."""
    nested, old = _mapping(section, _NESTED), _mapping(section, SCALING)
    if "full_attention" in nested:
        return _mapping(nested, "full_attention") | old
    return old or nested or _mapping(entry.defaults, SCALING)


def _scaling(rope: Json, others: tuple[str, ...]) -> Json | None:
    """In one spelling. None: plain RoPE."""
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    kind = _ROPE_ALIASES.get(kind, kind)
    if kind == "default":
        return None
    values = _YARN_DEFAULTS | {key: value for key, value in rope.items() if value is not None}
    return {"type": kind} | {
        key: values[key] for key in (*_ROPE_KEYS.get(kind, ()), *others) if key in values
    }


def _depends_on_context(stated: Json) -> bool:
    return bool(stated[SCALING]) and stated[SCALING]["type"] in ("dynamic", "longrope")


def _period(kinds: list[str]) -> int | None:
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    return full[0] + 1 if full and full == list(range(full[0], len(kinds), full[0] + 1)) else None


def _with_derived(settings: Json) -> Json:
    """What cannot be derived is left out."""
    heads = count(settings, "num_attention_heads")
    derived = {"num_key_value_heads": heads, "head_dim": heads and count(settings, "hidden_size") // heads}
    known = {key: derived.get(key) if value == DERIVED else value for key, value in settings.items()}
    return {key: value for key, value in known.items() if value or settings[key] != DERIVED}
