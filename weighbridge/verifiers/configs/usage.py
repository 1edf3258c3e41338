"""Which settings transformers' own code for a model reads, found in that code's syntax tree."""

import ast
import inspect
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from weighbridge.verifiers.configs.settings import ABSENT

# Masks, caches and rotary tables take the config from whatever model calls them.
_SHARED_CODE = ("masking_utils", "cache_utils", "modeling_rope_utils", "integrations.moe")
# These only check or derive other settings, which are compared in their own right.
_PREPARING = ("__post_init__", "__init__", "validate", "convert_")


@dataclass(slots=True)
class Usage:
    # Every attribute and string in the model's code. This overstates what it reads, and misses nothing.
    named: set[str] = field(default_factory=set)
    # What is read from a config by name, with the value that stands in for an absent key.
    looked_up: dict[str, Any] = field(default_factory=dict)
    # What a config class sets as it is built, though it may declare no such field.
    derived: set[str] = field(default_factory=set)


def usage_of(model: Any, configs: list[Any]) -> Usage:
    usage = Usage()
    for name in _SHARED_CODE:
        usage.looked_up |= _lookups(_tree(f"transformers.{name}"))
    for tree in _own_code(model.modules()):
        usage.named |= _names(tree)
        usage.looked_up |= _lookups(tree)
    usage.named |= usage.looked_up.keys()
    for tree in _own_code(configs):
        for method in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            if method.name.startswith(_PREPARING):
                attributes = (node for node in ast.walk(method) if isinstance(node, ast.Attribute))
                usage.derived |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
            else:
                usage.named |= _names(method)
    for config in configs:
        usage.named |= set(config.attribute_map.values())
    return usage


def _own_code(objects: Any) -> list[ast.Module]:
    modules = {base.__module__ for kind in set(map(type, objects)) for base in kind.__mro__}
    return [_tree(name) for name in sorted(modules) if name.startswith("transformers.models.")]


@cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(import_module(module)))


@cache
def _names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


@cache
def _lookups(tree: ast.AST) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=key, ctx=ast.Load()) if _is_config(owner):
                found.setdefault(key, ABSENT)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(key)), *rest]
            ) if _is_config(owner):
                default = rest[0] if rest else ast.Constant(None)
                found[key] = default.value if isinstance(default, ast.Constant) else ABSENT
    return found


def _is_config(node: ast.expr) -> bool:
    return getattr(node, "id", getattr(node, "attr", "")).endswith("config")
