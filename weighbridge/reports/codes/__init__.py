"""Every finding code. Each TOML file here is one subject, with a line `code = ["severities", "Meaning."]`."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Code(NamedTuple):
    subject: str
    severities: list[str]
    meaning: str


@cache
def finding_codes() -> dict[str, Code]:
    return {
        name: Code(subject, severities.split(), meaning)
        for path in sorted(Path(__file__).parent.glob("*.toml"))
        for subject, table in tomllib.loads(path.read_text(encoding="utf-8")).items()
        for name, (severities, meaning) in table.items()
    }
