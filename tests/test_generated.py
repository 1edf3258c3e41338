"""The schemas and the table of finding codes are those of the source."""

import json
import re
import tomllib

import jsonschema
import pytest

import weighbridge
from scripts.generate import FINDINGS_PAGE, ROOT, findings_page, pages_with_format_tables, schema_files
from tests.support.fixtures import fixture
from weighbridge.verifiers.gate.policy import Policy

STALE = "run `python -m scripts.generate`"


def test_the_schemas_are_current():
    assert {path: path.read_text() for path in (ROOT / "schemas").iterdir()} == schema_files(), STALE


def test_the_format_tables_are_those_that_the_command_prints(cli):
    for path, text in pages_with_format_tables().items():
        assert path.read_text(encoding="utf-8") == text, STALE
    tables = cli("formats", "--markdown")[1].partition("exact:")[0]
    assert "| W4 |" in tables and tables in (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")


def test_the_command_prints_each_schema(cli):
    for name in cli("schema")[1].split():
        code, out, _ = cli("schema", name)
        assert (code, out) == (0, (ROOT / "schemas" / f"{name}.schema.json").read_text())
        jsonschema.Draft202012Validator.check_schema(json.loads(out))
    assert "Did you mean policy?" in cli("schema", "polcy")[2]


def test_what_we_write_fits_its_schema(cli, tmp_path):
    source = fixture("compressed-tensors/nvfp4-w4a4")
    weighbridge.convert(source, tmp_path / "out", to="dense", report=tmp_path / "report.json")
    for name, path in (("report", "report.json"), ("provenance", "out/weighbridge.json")):
        schema, document = json.loads(cli("schema", name)[1]), json.loads((tmp_path / path).read_text())
        jsonschema.validate(document, schema)
        del document["schema_version"]
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document, schema)


def test_the_policies_in_the_docs_are_valid(cli):
    policies = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "gate.md").read_text(), re.DOTALL)
    assert policies
    for policy in map(tomllib.loads, policies):
        Policy.model_validate(policy)
        jsonschema.validate(policy, json.loads(cli("schema", "policy")[1]))


def test_the_page_of_finding_codes_is_current():
    assert FINDINGS_PAGE.read_text(encoding="utf-8") == findings_page(), STALE
