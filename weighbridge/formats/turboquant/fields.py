"""One description of a JSON value, from which come both its checks and its JSON Schema."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding

MEND = "Correct the field, or delete the sidecar and write it again."
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Field:
    """`types` are JSON Schema's names, with spaces between. `each` describes every element or map value."""

    types: str
    required: bool = True
    choices: tuple[object, ...] = ()
    least: int | None = None
    most: int | None = None
    positive: bool = False
    members: Mapping[str, "Field"] | None = None
    each: "Field | None" = None
    # Whether members that are not listed are to be expected.
    is_open: bool = False

    def schema(self) -> Json:
        types = self.types.split()
        result: Json = {"type": types[0] if len(types) == 1 else types}
        limits = {
            "enum": list(self.choices) or None,
            "minimum": self.least,
            "maximum": self.most,
            "exclusiveMinimum": 0 if self.positive else None,
        }
        result |= {key: value for key, value in limits.items() if value is not None}
        if self.members is not None:
            result["properties"] = {key: member.schema() for key, member in self.members.items()}
            result["required"] = [key for key, member in self.members.items() if member.required]
        if self.each is not None:
            result["items" if "array" in types else "additionalProperties"] = self.each.schema()
        return result

    def check(self, value: Any, file: str, place: str = "") -> Iterator[Finding]:
        """A finding's `tensor` is the path of the field, such as `recipe.bits`."""
        kind, types = _TYPE_NAMES[type(value)], self.types.split()
        if kind not in types and not (kind == "integer" and "number" in types):
            message, expected = "the field has the wrong type", " or ".join(types)
            yield Finding("sidecar-field-type", "error", message, file, place, expected, shown(value), MEND)
        elif allowed := self._violated(value, kind):
            message = "the runtime rejects this value"
            yield Finding("sidecar-field-value", "error", message, file, place, allowed, shown(value), MEND)
        elif self.members is not None and kind == "object":
            yield from self._check_members(self.members, value, file, f"{place}." if place else "")
        elif self.each is not None and kind in ("array", "object"):
            for key, element in enumerate(value) if kind == "array" else value.items():
                yield from self.each.check(element, file, f"{place}[{shown(key)}]")

    def _violated(self, value: Any, kind: str) -> str | None:
        if self.choices and value not in self.choices:
            return " or ".join(map(shown, self.choices))
        if kind not in ("integer", "number"):
            return None
        if self.positive and value <= 0:
            return "more than 0"
        if self.least is not None and value < self.least:
            return f"at least {self.least}"
        return f"at most {self.most}" if self.most is not None and value > self.most else None

    def _check_members(
        self, members: Mapping[str, "Field"], value: Json, file: str, prefix: str
    ) -> Iterator[Finding]:
        for key, member in members.items():
            if key in value:
                yield from member.check(value[key], file, prefix + key)
            elif member.required:
                message = "a required field is missing"
                yield Finding("sidecar-field-missing", "error", message, file, prefix + key, fix=MEND)
        for key in () if self.is_open else sorted(value.keys() - members.keys()):
            message, fix = "no known writer or runtime uses this field", "Check its spelling."
            yield Finding("sidecar-field-unknown", "warning", message, file, prefix + key[:80], fix=fix)


def shown(value: object) -> str:
    """A value as JSON, cut to a length that suits a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:97]}..."
