"""Comparing configs that transformers has no class for. A checkpoint's code is parsed, and never run."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.text import read_text
from weighbridge.verifiers.configs.settings import (
    ABSENT,
    ROPE_KEYS,
    TIE,
    Change,
    is_incidental,
    rope_changes,
)

_CODE_BYTES = 1 << 20
_FILLED_IN = ("pad_token_id", "head_dim", "num_key_value_heads", "layer_types")
# What every config class inherits. Some releases of transformers spell these out as they save.
_INHERITED = {
    "is_encoder_decoder": False,
    "is_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "cross_attention_hidden_size": None,
    "decoder_start_token_id": None,
    "pad_token_id": None,
}


def parsed_code(path: Path) -> ast.Module | None:
    with suppress(WeighbridgeError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(read_text(path, _CODE_BYTES))
    return None


def stated_changes(found: Json, wanted: Json, files: Mapping[str, Path]) -> Iterator[Change]:
    """Any setting may matter. One that is only on one side is held against the default in the code."""
    classes, others = _classes(wanted), _classes(found)
    for name, target in classes.items():
        if others.get(name) != target:
            yield Change(f"auto_map.{name}", target, others.get(name, ABSENT))
    yield from _section_changes(found, wanted, "", _defaults(classes.get("AutoConfig", ""), files))


def _section_changes(found: Json, wanted: Json, prefix: str, defaults: Json) -> Iterator[Change]:
    usual = {key: defaults[key] for key in ROPE_KEYS if key in defaults}
    yield from rope_changes(usual | found, usual | wanted, prefix)
    for key in wanted | found:
        is_judged_elsewhere = key in (*ROPE_KEYS, "architectures") or (key == "model_type" and not prefix)
        if is_judged_elsewhere or is_incidental(key, None):
            continue
        default = defaults.get(key, _INHERITED.get(key, True if key == TIE else ABSENT))
        ours, theirs = found.get(key, default), wanted.get(key, default)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _section_changes(ours, theirs, f"{prefix}{key}.", {})
        elif ours != theirs and not (key == TIE and key in found and key in wanted):
            # Saving spells out the values that a class derives, and quantizers choose a padding token.
            is_filled_in = theirs is ABSENT or (theirs is None and key in _FILLED_IN)
            yield Change(prefix + key, theirs, ours, moves_logits=not is_filled_in)


def _classes(config: Json) -> dict[str, str]:
    """`auto_map`, without the repository that saving may put before each class."""
    classes = config.get("auto_map")
    entries = classes.items() if isinstance(classes, dict) else ()
    return {name: str(target).rpartition("--")[2] for name, target in entries}


def _defaults(target: str, files: Mapping[str, Path]) -> Json:
    """The constant defaults of the config class that `module.Class` names."""
    module, _, name = target.rpartition(".")
    tree = parsed_code(files[f"{module}.py"]) if f"{module}.py" in files else None
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)] if tree else []
    defaults: dict[str, Any] = {}
    for member in (member for node in classes if node.name == name for member in node.body):
        for key, value in _declarations(member):
            with suppress(ValueError, TypeError):
                constant = ast.literal_eval(value)
                defaults[key] = list(constant) if isinstance(constant, tuple) else constant
    return defaults


def _declarations(member: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(member, ast.FunctionDef) and member.name == "__init__":
        names = (argument.arg for argument in reversed(member.args.args))
        yield from zip(names, reversed(member.args.defaults), strict=False)
    elif isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name) and member.value:
        yield member.target.id, member.value
