"""The conversations on which chat templates are compared."""

from collections.abc import Iterator

from weighbridge.ir.checkpoint import Json


def _says(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}


_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where <é> & when"},
        "unit": {"type": "string", "description": "Of temperature", "enum": ["C", "F"]},
        "days": {"type": "array", "description": "Which days", "items": {"type": "integer"}},
    },
    "required": ["city"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Gives the {name}.", "parameters": _PARAMETERS},
    }
    for name in ("weather", "tide")
]
_CALLS = [
    {
        "id": f"call0000{n}",
        "type": "function",
        "function": {"name": name, "arguments": {"city": "Köln", "days": [n]}},
    }
    for n, name in enumerate(("weather", "tide"))
]
_RESULTS = [_says("tool", f"{n} degrees", name="weather", tool_call_id=f"call0000{n}") for n in range(2)]
_SYSTEM, _QUESTION = _says("system", "Be brief."), _says("user", "What is 2 + 2?")
_ANSWER, _FOLLOW_UP = _says("assistant", "It is 4."), _says("user", "And 3 + 3?")
_THOUGHT = "Add the two."
_MEDIA = [{"type": kind, kind: "x"} for kind in ("image", "text", "video", "audio", "image", "text")]

PLAIN: Json = {"messages": [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]}
CHATS: dict[str, Json] = {
    "one question": {"messages": [_QUESTION]},
    "a system message": {"messages": [_SYSTEM, _QUESTION]},
    "an answer": {"messages": [_QUESTION, _ANSWER]},
    "several turns": PLAIN,
    "a long chat": {"messages": [_QUESTION, _ANSWER] * 40 + [_says("user", "Go on. " * 2000)]},
    "spaces and markup": {
        "messages": [
            _says(role, f' \n<b>É</b> & "{role}"\r\n\n ') for role in ("system", "user", "assistant")
        ]
    },
    "empty messages": {"messages": [_says(role, "") for role in ("system", "user", "assistant")]},
    "a repeated role": {"messages": [_QUESTION, _FOLLOW_UP]},
    "a late system message": {"messages": [_QUESTION, _ANSWER, _SYSTEM, _FOLLOW_UP]},
    "reasoning in the answer": {
        "messages": [_QUESTION, _says("assistant", f"<think>\n{_THOUGHT}\n</think>\n\n4")] * 2
    },
    "reasoning beside the answer": {
        "messages": [_QUESTION, _ANSWER | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}] * 2
    },
    "text in parts": {
        "messages": [
            _says(role, [{"type": "text", "text": role}]) for role in ("system", "user", "assistant")
        ]
    },
    "images and other media": {"messages": [_says("user", _MEDIA)]},
    "documents": {"messages": [_QUESTION], "documents": [{"title": "Sums", "text": "Two and two are four."}]},
    "tools": {"messages": [_QUESTION], "tools": _TOOLS},
    "a tool call": {
        "messages": [_SYSTEM, _QUESTION, _says("assistant", "", tool_calls=_CALLS[:1]), _RESULTS[0], _ANSWER],
        "tools": _TOOLS,
    },
    "two tool calls": {
        "messages": [_QUESTION, _says("assistant", "Let me look.", tool_calls=_CALLS), *_RESULTS],
        "tools": _TOOLS,
    },
}


def chats_for(variables: list[str], words: list[str]) -> Iterator[tuple[str, Json]]:
    """The usual chats, then those that reach what these templates name: their switches and their roles."""
    yield from CHATS.items()
    for name in variables:
        for value in (True, False, "high", *words):
            for chat in ("several turns", "a tool call") if isinstance(value, bool) else ("several turns",):
                yield f"{chat}, with {name}={value!r}", CHATS[chat] | {name: value}
    for word in words:
        yield f"the role {word!r}", {"messages": [_QUESTION, _says(word, "Noted.")]}
        yield f"the role {word!r} first", {"messages": [_says(word, "Noted."), _QUESTION]}
        yield (
            f"messages with {word!r}",
            {"messages": [_says(role, f"A {word} B") for role in ("system", "user", "assistant")]},
        )
        yield f"a part of type {word!r}", {"messages": [_says("user", [{"type": word, word: "x"}])]}
