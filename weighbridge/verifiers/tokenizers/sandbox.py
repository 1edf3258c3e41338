"""Rendering chat templates in Jinja's sandbox. This runs as a process of its own, with limits.

The sandbox keeps a template from Python's objects, but not from looping or filling the memory.
Standard input holds the request as JSON, and standard output gets the answer.
"""

import json
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS = 5
_MEMORY_BYTES = 1 << 30
_MOST_CHARACTERS = 1 << 25
_MOST_NAMES = 40
# Both sides of a comparison must see the same time.
_NOW = datetime(2025, 3, 4, 15, 6, 7)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> ImmutableSandboxedEnvironment:
    """With the options, filters and functions that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _NOW.strftime}
    return environment


def _named(text: str) -> dict[str, list[str]]:
    """The variables that a template takes, and the words that it compares things with."""
    tree = _environment().parse(text)
    constants = (node.value for test in tree.find_all(nodes.Compare) for node in test.find_all(nodes.Const))
    words = {word for word in constants if isinstance(word, str) and re.fullmatch(r"\S{1,40}", word)}
    variables = meta.find_undeclared_variables(tree)
    return {"variables": sorted(variables)[:_MOST_NAMES], "words": sorted(words)[:_MOST_NAMES]}


def _rendered(text: str, chats: list[dict[str, Any]]) -> Iterator[dict[str, str]]:
    template, room = _environment().from_string(text), _MOST_CHARACTERS
    for variables in chats:
        pieces = []
        try:
            for piece in template.generate(variables):
                if (room := room - len(piece)) < 0:
                    raise MemoryError
                pieces.append(piece)
        except MemoryError:
            raise
        except Exception as error:  # templates refuse chats on purpose, and fail on them by accident
            yield {"error": str(error)[:200]}
        else:
            yield {"text": "".join(pieces)}


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    request = json.load(sys.stdin)
    text, chats = request["template"], request["chats"]
    try:
        answer: dict[str, Any] = _named(text) if chats is None else {"chats": list(_rendered(text, chats))}
    except MemoryError:
        answer = {"error": "it passes the limit on memory or output"}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"[:200]}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
