"""A model type's entry: what transformers and vLLM say of it, under what is written by hand."""

import re
import tomllib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

FOLDER = Path(__file__).parent
_MODEL_TYPE = re.compile(r"[a-zA-Z0-9][\w.-]{0,99}", re.ASCII)


class Role(StrEnum):
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERT = "expert"
    ROUTER = "router"
    TOWER = "tower"
    # What only a draft (multi-token prediction) layer has. Its attention and MLP keep their own roles.
    DRAFT = "draft"
    EMBEDDING = "embedding"
    HEAD = "head"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Part:
    """A module with a weight, or a tensor on its own. docs/families.md explains each field."""

    kind: Literal["linear", "conv1d", "embedding", "norm", "other", "buffer"]
    role: Role = Role.OTHER
    shape: str = ""
    # "always", "maybe", "loaded", "on top", "with PART", "without PART", or a condition on the config.
    when: str = "always"
    # "always", "never", "maybe", or a condition such as "if qkv_bias and unless is_decoder".
    bias: str = "never"
    offset: int | None = None
    # Whether transformers joins, cuts or transposes it as it loads, so that a file may hold that form.
    converted: bool = False
    # Its name within a layer, or within the decoder, where `save_pretrained` gives it another.
    saved_as: str | None = None


@dataclass(frozen=True)
class Entry:
    """Parts and towers are named by their keys: see `Spelling.key`."""

    architecture: str = ""
    root: str = "model"
    # Whether transformers has everything but the head under `root`.
    is_rooted: bool = False
    # The model type whose entry describes the decoder, if the config names no other.
    decoder: str | None = None
    # The head's name in a file. Empty if the class has none.
    head: str = "lm_head"
    embedding: str | None = None
    ties_head: bool = False
    # Whether a wrapper that says it is untied is tied all the same, if its decoder's section says so.
    follows_decoder_tie: bool = False
    # Each stack of decoder layers, and the formula that counts them.
    stacks: dict[str, str] = field(default_factory=dict)
    # The roles that every layer has some part for.
    layers_need: list[str] = field(default_factory=list)
    # The number of experts in a layer, where the usual settings do not give it.
    expert_count: str | None = None
    # Each tower, and the section of the config that describes it. A projector has none.
    towers: dict[str, str] = field(default_factory=dict)
    renames: list[list[str]] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    # The rest is in the names of files, as ends of names.
    fused: dict[str, list[str]] = field(default_factory=dict)
    served_dense: list[str] = field(default_factory=list)


@cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / name).read_text(encoding="utf-8"))


def inherited_tables(name: str) -> dict[str, dict[str, Any]]:
    """By model type. Each starts from `shared` or from the one that it is `like`, `without` some keys."""
    tables = {model_type: dict(own) for model_type, own in _table(name).items()}
    whole = {"": tables.pop("shared")}
    for model_type, own in tables.items():
        without, fields = own.pop("without", ()), dict(whole[own.pop("like", "")])
        for field_name, inherited in fields.items():
            if isinstance(inherited, dict):
                kept = {key: value for key, value in inherited.items() if key not in without}
                fields[field_name] = kept | own.pop(field_name, {})
        whole[model_type] = fields | own
    return {model_type: fields for model_type, fields in whole.items() if model_type}


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    result = below | above
    for key in below.keys() & above.keys():
        if isinstance(above[key], dict):
            result[key] = _merged(below[key], above[key])
        elif key in ("renames", "served_dense"):
            result[key] = above[key] + below[key]
    return result


def _fields(model_type: str) -> dict[str, Any]:
    generated = f"data/{model_type}.toml"
    is_generated = _MODEL_TYPE.fullmatch(model_type) and (FOLDER / generated).is_file()
    fields = _table(generated) if is_generated else {}
    for name in ("vllm.toml", "written.toml"):
        fields = _merged(fields, _table(name).get(model_type, {}))
    return _merged(_fields(fields["like"]), fields) if "like" in fields else fields


@lru_cache(maxsize=64)
def lineage(model_type: str) -> list[str]:
    """The model type, and those whose layout of experts it may share."""
    fields = _fields(model_type)
    like = fields.get("experts_like", fields.get("like"))
    return [model_type, *(lineage(like) if like else ())]


@lru_cache(maxsize=64)
def entry_of(model_type: str) -> Entry | None:
    if not (written := _fields(model_type)):
        return None
    fields = {key: value for key, value in written.items() if key not in ("like", "experts_like")}
    parts = {
        f"{prefix}.{name}".lstrip("."): Part(**part | {"role": Role(part.get("role", "other"))})
        for prefix, members in fields.pop("parts", {}).items()
        for name, part in members.items()
    }
    return Entry(**fields, parts=parts)
