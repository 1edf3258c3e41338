"""What programs may depend on, as one line for each promise. A later release may only add lines.

The exception is a line with "requires": a later release may drop one, and may not add one to an old name.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from enum import Enum
from typing import Any

from typer.main import get_command

import weighbridge
from weighbridge.cli.app import build_app
from weighbridge.formats.registry import ADAPTERS
from weighbridge.reports.codes import finding_codes
from weighbridge.verifiers.json_schemas import SCHEMAS

# Of the classes that users do not build, docs/python.md promises only these members.
_MEMBERS = {
    "Checkpoint": ("format", "config", "dtype", "dequantize", "weights", "tensors"),
    "GateResult": ("passed", "findings", "waived", "moves"),
}


def public_surface() -> list[str]:
    lines = [line for name in weighbridge.__all__ for line in _name(name, getattr(weighbridge, name))]
    group: Any = get_command(build_app())
    lines += _command("weighbridge", group)
    for name, command in group.commands.items():
        lines += _command(f"weighbridge {name}", command)
    lines += [f"format {name}: is read" for name in ADAPTERS]
    lines += [f"format {name}: is written" for name, adapter in ADAPTERS.items() if adapter.writable]
    lines += [f"schema {name}: exists" for name in SCHEMAS]
    lines += [f"finding {code}: exists" for code in finding_codes()]
    return sorted(set(lines))


def _name(name: str, value: Any) -> Iterator[str]:
    yield f"{name}: exists"
    if inspect.isfunction(value):
        yield from _signature(name, value)
    if not inspect.isclass(value):
        return
    yield from (f"{name}: is a {base.__name__}" for base in value.__mro__[1:-1] if _is_promised(base))
    if issubclass(value, Enum):
        yield from (f"{name}.{member.name}: is {member.value!r}" for member in value)
        return
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for member in {*fields, *getattr(value, "model_fields", ()), *vars(value)}:
        if member in _MEMBERS.get(name, [member]) and not member.startswith(("_", "model_")):
            yield from _name(f"{name}.{member}", _bound(value, member))
    if name == "TurboQuantCache":
        yield from _signature(name, value)


def _is_promised(base: type) -> bool:
    return base.__module__ == "builtins" or base.__name__ in weighbridge.__all__


def _bound(owner: type, member: str) -> object:
    found = getattr(owner, member, None)
    return getattr(found, "__func__", found)


def _signature(name: str, function: Any) -> Iterator[str]:
    given = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(each for each in given if each.name not in ("self", "cls")):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}: takes further {parameter.kind.description} arguments"
            continue
        yield f"{name}: takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}: takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            yield f"{name}: requires {parameter.name}"
        else:
            yield f"{name}: {parameter.name} defaults to {parameter.default!r}"


def _command(name: str, command: Any) -> Iterator[str]:
    yield f"{name}: exists"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        is_argument = each in arguments
        spellings = [f"argument {arguments.index(each)}"] if is_argument else each.opts + each.secondary_opts
        for spelling in spellings:
            kind = "the flag " if not is_argument and each.is_flag else ""
            yield f"{name}: takes {kind}{spelling}"
        if each.multiple or each.nargs == -1:
            yield f"{name}: takes {spellings[0]} several times"
        if each.required:
            yield f"{name}: requires {spellings[0]}"
        else:
            yield f"{name}: {spellings[0]} defaults to {each.default!r}"
