"""Comparing chat templates by the text that they render."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from weighbridge.formats.common.tokenizer_files import TokenizerFiles
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.verifiers.tokenizers.chats import chats_for
from weighbridge.verifiers.tokenizers.excerpts import first_difference

_RESTORE = (
    "Restore the reference's template. A chat_template.jinja overrides the one in tokenizer_config.json."
)
# The sandbox limits its own CPU time. This only ends one that a busy machine never lets run.
_WALL_SECONDS = 300
_GIVEN = ("messages", "tools", "documents", "add_generation_prompt")


class _UnusableError(WeighbridgeError):
    """A template does not compile, or passes a limit."""


def compare_templates(
    found: TokenizerFiles, wanted: TokenizerFiles, our_tokens: Json, their_tokens: Json
) -> Iterator[Finding]:
    """The tokens are each side's special ones, by the names under which templates use them."""
    findings: dict[Finding, None] = {}
    for for_processor in (False, True):
        ours, theirs = found.templates(for_processor), wanted.templates(for_processor)
        # Saving a processor gives its tokenizer the processor's template.
        also_right = wanted.templates(for_processor=True)
        # Loaders choose the template of this name by themselves, whenever there are tools.
        for name in dict.fromkeys([*theirs, *({"tool_use"} & ours.keys() if theirs else ())]):
            file, text = theirs.get(name) or theirs.get("default") or ours[name]
            if name not in ours:
                findings[template_lost(file)] = None
                continue
            if also_right.get(name, ("", ""))[1] == ours[name][1]:
                text = ours[name][1]
            if difference := _difference(ours[name][1], text, our_tokens, their_tokens):
                message, expected, value = difference
                place = ours[name][0], None if name == "default" else name
                findings[Finding("template-differs", "error", message, *place, expected, value, _RESTORE)] = (
                    None
                )
    yield from findings
    if not theirs and ours:
        message = "the checkpoint has a chat template, and the reference has none"
        yield Finding("template-differs", "warning", message, next(iter(ours.values()))[0])


def template_lost(file: str) -> Finding:
    message = "the reference has a chat template in this file, and the checkpoint has none"
    return Finding("side-file-lost", "error", message, file, fix="Copy it from the reference.")


def _difference(
    found: str, wanted: str, our_tokens: Json, their_tokens: Json
) -> tuple[str, str | None, str] | None:
    """What differs, then the reference's side of it and the checkpoint's."""
    changed = (key for key in our_tokens | their_tokens if our_tokens.get(key) != their_tokens.get(key))
    if found == wanted and not any(key in wanted for key in changed):
        return None
    try:
        chats = _chats(found, wanted, their_tokens)
        expected = _run(wanted, [their_tokens | chat for chat in chats.values()])["chats"]
        if not any("text" in each for each in expected):
            raise _UnusableError(expected[0]["error"])
    except _UnusableError as error:
        return "the chat template has changed, and the reference's cannot be rendered", None, str(error)
    try:
        rendered = _run(found, [our_tokens | chat for chat in chats.values()])["chats"]
    except _UnusableError as error:
        return "the chat template cannot be rendered", None, str(error)
    for label, ours, theirs in zip(chats, rendered, expected, strict=True):
        # A template may accept a chat that the reference's refuses.
        if "text" in theirs and ours != theirs:
            shown, value = first_difference(theirs["text"], ours.get("text", ""))
            value = value if "text" in ours else f"the error {ours['error']!r}"
            return "the chat template renders another prompt", f"{shown} for {label}", value
    return None


def _chats(found: str, wanted: str, tokens: Json) -> dict[str, Json]:
    named = _run(wanted, None)
    variables = [name for name in named["variables"] if name not in (*_GIVEN, *tokens)]
    words = list(named["words"])
    with suppress(_UnusableError):  # rendering it will say so
        words += _run(found, None)["words"]
    return {
        label + ending: {"tools": None, "documents": None, "add_generation_prompt": bool(ending)} | chat
        for label, chat in chats_for(variables, sorted(set(words)))
        for ending in ("", " and the prompt to answer")
    }


def _run(template: str, chats: list[Json] | None) -> Json:
    answer = _ask_sandbox(json.dumps({"template": template, "chats": chats}))
    if "error" in answer:
        raise _UnusableError(answer["error"])
    return answer


@lru_cache(maxsize=4)  # a tokenizer and its processor mostly share their template
def _ask_sandbox(request: str) -> Json:
    command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=_WALL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WeighbridgeError(f"chat templates cannot be compared: {error}") from error
    if done.returncode > 0:
        raise WeighbridgeError(f"chat templates cannot be compared: {done.stderr.strip()[-200:]}")
    answer: Json = {"error": "it passes the limit on time"} if done.returncode else json.loads(done.stdout)
    return answer
