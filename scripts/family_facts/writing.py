"""Entries as the text of their files."""

import dataclasses
from collections import defaultdict
from typing import Any

from scripts.family_facts.deriving import Derivation
from scripts.family_facts.probing import Survey, surveyed
from scripts.family_facts.toml_text import toml
from weighbridge.families.entries import FOLDER, Entry, Part

DATA = FOLDER / "data"
VERSION_FILE = DATA / "transformers-version.txt"


def entry_texts(model_type: str) -> dict[str, str]:
    """By model type. A wrapper also gives its decoder's entry, if that does not generate text on its own."""
    return _texts(surveyed(model_type))


def _texts(survey: Survey) -> dict[str, str]:
    derived = Derivation(survey)
    whole, in_towers = derived.whole(), derived.misnamed_in_towers()
    if survey.text_type in (None, "", survey.model_type) or not survey.text_module:
        decoder = derived.decoder()
        return {survey.model_type: _text(whole | decoder | {"parts": decoder["parts"] | in_towers})}
    if len(survey.builds) == 1 and derived.spelling.unwrapped(f"{survey.text_module}."):
        raise ValueError(f"its decoder lies under {survey.text_module}, which is no wrapper's usual prefix")
    texts = {survey.model_type: _text(whole | {"decoder": survey.text_type, "parts": in_towers})}
    if len(survey.builds) > 1:
        shared = {key: whole[key] for key in ("root", "head", "ties_head")}
        texts[survey.text_type] = _text(shared | derived.decoder())
    return texts


def _text(fields: dict[str, Any]) -> str:
    lines = [f"{key} = {toml(value)}" for key, value in _unusual(fields, Entry).items() if key != "parts"]
    sections = defaultdict(list)
    for key, part in fields["parts"].items():
        stack, mark, name = key.partition(".#.")
        line = f"{toml(name if mark else key)} = {toml(_unusual(part, Part))}"
        sections[f"{stack}.#" if mark else ""].append(line)
    for prefix, members in sections.items():
        lines += ["", f"[parts.{toml(prefix)}]", *members]
    return "\n".join(lines) + "\n"


def _unusual(values: dict[str, Any], record: type) -> dict[str, Any]:
    """Those that differ from the record's defaults, in the order of its fields."""
    return {
        each.name: values[each.name]
        for each in dataclasses.fields(record)
        if values.get(each.name, each.default) not in (each.default, None, [], {})
    }
