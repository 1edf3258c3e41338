"""Comparing configs as transformers loads them: with its defaults, and by what its code reads."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import transformers

from weighbridge.inference.architecture import build_config, build_model
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.runtimes.transformers.worker import silenced
from weighbridge.verifiers.configs.settings import (
    ABSENT,
    ROPE_KEYS,
    TIE,
    Change,
    is_incidental,
    rope_changes,
)
from weighbridge.verifiers.configs.usage import Usage, usage_of

# transformers fixes how some families route, and servers read it from the config.
_READ_BY_SERVERS = (
    "scoring_func",
    "topk_method",
    "norm_topk_prob",
    "routed_scaling_factor",
    "n_group",
    "topk_group",
)
_CONTEXT = "max_position_embeddings"


@dataclasses.dataclass(frozen=True, slots=True)
class Loaded:
    """Both configs as transformers completes them, and how they differ."""

    found: Json
    wanted: Json
    changes: tuple[Change, ...] = ()
    rejection: str | None = None


@lru_cache(maxsize=1)  # the audit and the weights check both ask
def compare_as_loaded(found_text: str, wanted_text: str) -> Loaded | None:
    """None if transformers does not load the reference's config."""
    with silenced():
        try:
            wanted = build_config(wanted_text)
        except WeighbridgeError:
            return None
        model = None
        with suppress(WeighbridgeError):  # it may need a library that is not installed
            model = build_model(build_config(wanted_text))
        try:
            found = build_config(found_text)
            usage = None if model is None else usage_of(model, list(_sections(wanted).values()))
            changes = list(_changes(found, wanted, usage)) if type(found) is type(wanted) else []
            changes = _without_late_defaults(changes, found, wanted)
            if model is not None and not any(change.moves_logits for change in changes):
                changes += _shape_changes(build_model(build_config(found_text)), model)
        except WeighbridgeError as error:
            return Loaded({}, {}, rejection=" ".join(str(error.__cause__ or error).split())[:200])
        return Loaded(found.to_dict(), wanted.to_dict(), tuple(changes))


def _without_late_defaults(changes: list[Change], found: Any, wanted: Any) -> list[Change]:
    """A class may fill in an unset value only once it was saved and loaded again, as Moshi's does."""
    unset = {change.key for change in changes if change.found is None or change.wanted is None}
    if unset:
        with suppress(WeighbridgeError, TypeError):  # not every config survives saving
            ours, theirs = (build_config(each.to_json_string(use_diff=False)) for each in (found, wanted))
            late = unset - {change.key for change in _changes(ours, theirs, None)}
            return [change for change in changes if change.key not in late]
    return changes


def _shape_changes(found: Any, wanted: Any) -> list[Change]:
    """A setting that sizes a tensor matters, whatever it is called."""
    ours, theirs = (
        {name: list(tensor.shape) for name, tensor in model.state_dict().items()} for model in (found, wanted)
    )
    if type(found) is not type(wanted):
        return []
    differing = (name for name in theirs | ours if ours.get(name) != theirs.get(name))
    name = next(differing, None)
    return [Change(f"the shape of {name}", theirs.get(name, ABSENT), ours.get(name, ABSENT))] if name else []


def _sections(config: Any, prefix: str = "") -> dict[str, Any]:
    sections = {prefix: config}
    for name, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig):
            sections |= _sections(part, f"{prefix}{name}.")
    return sections


def _changes(found: Any, wanted: Any, usage: Usage | None) -> Iterator[Change]:
    ours, theirs = _sections(found), _sections(wanted)
    decoder = wanted.get_text_config(decoder=True) if len(theirs) > 1 else wanted
    for prefix in theirs | ours:
        kinds = [type(side[prefix]).__name__ if prefix in side else ABSENT for side in (theirs, ours)]
        if kinds[0] != kinds[1]:
            yield Change(prefix.removesuffix("."), kinds[0], kinds[1])
        else:
            yield from _section_changes(
                ours[prefix], theirs[prefix], prefix, usage, theirs[prefix] is decoder
            )


def _section_changes(
    found: Any, wanted: Any, prefix: str, usage: Usage | None, is_decoder: bool
) -> Iterator[Change]:
    declared = {field.name for field in dataclasses.fields(wanted)} | {"per_layer_config"}
    ours, theirs = _values(found, declared), _values(wanted, declared)
    has_rope = not declared.isdisjoint(ROPE_KEYS)
    if has_rope:
        yield from rope_changes(ours, theirs, prefix)
    for key in theirs | ours:
        now, before = ours.get(key, ABSENT), theirs.get(key, ABSENT)
        if now == before or is_incidental(key, wanted.model_type) or (has_rope and key in ROPE_KEYS):
            continue
        if key == "head_dim" and _implied_head_dim(ours) == _implied_head_dim(theirs):
            continue  # a class that derives it in another way shows that in a shape
        if key == _CONTEXT and has_rope:
            moves_logits = False
        elif key in _READ_BY_SERVERS and ABSENT not in (now, before):
            moves_logits = True
        elif key in declared or (usage and key in usage.derived and ABSENT not in (now, before)):
            moves_logits = usage is None or key in usage.named
        elif usage and is_decoder and key in usage.looked_up:
            moves_logits = _differ_as_read(now, before, usage.looked_up[key])
        else:
            moves_logits = False
        if moves_logits or ABSENT not in (now, before):
            yield Change(prefix + key, before, now, moves_logits)


def _implied_head_dim(values: Json) -> object:
    hidden, heads = values.get("hidden_size"), values.get("num_attention_heads")
    usual = hidden // heads if type(hidden) is int and type(heads) is int and heads else None
    return values.get("head_dim") or usual


def _differ_as_read(found: Any, wanted: Any, default: Any) -> bool:
    """For a key that no class declares. Where the code computes its default, a shape shows the change."""
    values = [default if value is ABSENT else value for value in (found, wanted)]
    return ABSENT not in values and values[0] != values[1] and any(values)


def _values(config: Any, declared: set[str]) -> Json:
    """A section's own settings, as JSON would hold them."""
    parts = {prefix.partition(".")[0] for prefix in _sections(config)}
    values: Json = json.loads(json.dumps(config.to_dict(), default=str))
    if "layer_types" in declared and set(values.get("layer_types") or ()) == {"full_attention"}:
        values["sliding_window"] = None
    return {key: value for key, value in values.items() if key not in (*parts, TIE, "architectures")}
