"""Values as TOML, one line each but for lists of lists."""

import json
import re
from typing import Any


def toml(value: Any) -> str:
    if isinstance(value, dict):
        keys = {key: key if re.fullmatch(r"\w+", key) else toml(key) for key in value}
        return "{ " + ", ".join(f"{keys[key]} = {toml(entry)}" for key, entry in value.items()) + " }"
    if isinstance(value, list) and isinstance(value[0], list):
        return "[\n" + "".join(f"    {toml(entry)},\n" for entry in value) + "]"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return f"'{value}'" if isinstance(value, str) and "\\" in value else json.dumps(value)
