"""The table of finding codes matches the source. `conftest.py` also watches what every other test emits."""

import re
from pathlib import Path

import weighbridge
from weighbridge.reports.codes import finding_codes

PACKAGE = Path(weighbridge.__file__).parent
SOURCE = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
CODES = finding_codes()


def test_every_code_in_the_source_is_declared_with_its_severity():
    made = set(re.findall(r'(?:\bFinding|\.note)\(\s*"([^"]+)",\s*(?:"(info|warning|error)",)?', SOURCE))
    made |= {(code, "error") for code in re.findall(r'(?:\bdamaged|\.fault)\(\s*"([^"]+)"', SOURCE)}
    assert len(made) > 150
    assert {code for code, _ in made} - CODES.keys() == set()
    assert [
        (code, severity) for code, severity in made if severity not in ("", *CODES[code].severities)
    ] == []


def test_every_declared_code_is_in_the_source():
    assert [code for code in CODES if f'"{code}"' not in SOURCE] == []


def test_each_code_is_declared_once_with_severities_and_a_sentence():
    tables = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.glob("reports/codes/*.toml"))
    assert sorted(re.findall(r"^(\S+) = ", tables, re.MULTILINE)) == sorted(CODES)
    for name, code in CODES.items():
        assert code.severities and set(code.severities) <= {"info", "warning", "error"}, name
        assert code.meaning.endswith(".") and "|" not in code.meaning, name
