"""`audit` of several paths, and of a folder of models."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import weighbridge
from tests.support.checkpoints import dense_llama
from tests.support.fixtures import DATA
from tests.support.models import edit_config
from weighbridge import WeighbridgeError
from weighbridge.verifiers.json_schemas import SCHEMAS


@pytest.fixture
def models(tmp_path):
    root = tmp_path / "models"
    for name in ("a", "cut", "exotic", "org/nested", "org/nested/checkpoint-5", ".hidden.partial"):
        dense_llama(root / name, layers=1)
    shard = root / "cut" / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    edit_config(root / "exotic", quantization_config={"quant_method": "exl9"})
    for name in ("lost-weights", "empty"):
        (root / name).mkdir()
    shutil.copy(root / "a" / "config.json", root / "lost-weights")
    (root / "junk.gguf").write_bytes(b"no model")
    (root / "README.md").write_text("Our models")
    return root


def test_a_folder_of_models_gives_one_report_in_which_none_hides_another(cli, models, tmp_path):
    reports = [tmp_path / f"all.{suffix}" for suffix in ("json", "md", "xml", "html")]
    code, output, _ = cli("audit", models, *(f"--report={path}" for path in reports))
    assert code == 1 and output.splitlines()[-1] == "FAIL: 2 of 6 checkpoints passed"
    report = weighbridge.read_report(reports[0])
    verdicts = {member.checkpoint.path.removeprefix(f"{models}/"): member.passed for member in report.members}
    assert verdicts == {"a": True, "org/nested": True} | dict.fromkeys(
        ("cut", "exotic", "junk.gguf", "lost-weights"), False
    )
    places = {finding.code: finding.file for finding in report.findings}
    assert (places["not-audited"], places["no-checkpoint"]) == (str(models / "exotic"), str(models / "empty"))
    assert str(models / "cut" / "model.safetensors") in {finding.file for finding in report.findings}
    for text in (output, *(path.read_text() for path in reports)):
        assert all(name in text for name in verdicts)
    failures = {s.get("name"): s.get("failures") for s in ElementTree.parse(reports[2]).iter("testsuite")}
    assert (failures[str(models / "a")], failures[str(models / "cut")]) == ("0", "1")
    alone = weighbridge.audit(models / "a", report=tmp_path / "a.json")
    assert (report.members[0].checks, report.members[0].checkpoint) == (alone.checks, alone.checkpoint)


def test_several_paths_have_one_exit_code(cli, models):
    sound = (models / "a", models / "org")
    assert cli("audit", *sound, models / "a")[1].endswith("PASS: 2 of 2 checkpoints passed\n")
    assert [cli("audit", *sound, *more)[0] for more in ((), (models / "absent",), (models / "empty",))] == [
        0,
        1,
        1,
    ]
    assert (
        cli("audit", *sound, "--against", models / "absent")[0]
        == cli("audit", *sound, "--runtime", "x")[0]
        == 2
    )
    assert weighbridge.audit(sound, against=models / "a", headers_only=True).passed
    with pytest.raises(WeighbridgeError, match="empty"):
        weighbridge.audit([])


def test_a_broken_model_is_not_taken_for_a_folder_of_models(models):
    (models / "org" / "nested" / "model.safetensors").unlink()
    report = weighbridge.audit(models / "org" / "nested")
    assert not report.passed and not report.members


def test_the_report_of_several_passes_no_gate(cli, models, tmp_path):
    weighbridge.audit([models / "a"], report=tmp_path / "all.json")
    assert cli("gate", tmp_path / "all.json", "--checkpoint", models / "a")[0] != 0


def test_names_of_any_bytes_reach_every_report(cli, tmp_path):
    for name in ("a|b <i>", os.fsdecode(b"caf\xe9")):
        dense_llama(tmp_path / "models" / name, layers=1)
    reports = [f"--report={tmp_path}/all.{suffix}" for suffix in ("json", "md", "xml", "html")]
    assert cli("audit", tmp_path / "models", *reports)[0] == 0
    report = weighbridge.read_report(tmp_path / "all.json")
    assert [Path(member.checkpoint.path) for member in report.members] == sorted(
        (tmp_path / "models").iterdir()
    )
    jsonschema.validate(json.loads((tmp_path / "all.json").read_text()), SCHEMAS["report"]())
    assert not any("<i>" in (tmp_path / f"all.{suffix}").read_text() for suffix in ("md", "xml", "html"))


def test_each_gguf_model_beside_a_config_is_audited(tmp_path):
    for name in ("q4.gguf", "q8.gguf"):
        shutil.copy(DATA / "released" / "0.2.0" / "checkpoints" / "gguf.gguf", tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert [member.passed for member in weighbridge.audit(tmp_path).members] == [True, True]
    assert not weighbridge.audit(dense_llama(tmp_path, layers=1)).members


def test_a_stray_weight_file_hides_no_model(models):
    shutil.copy(models / "a" / "model.safetensors", models / "org" / "scales.safetensors")
    paths = [member.checkpoint.path for member in weighbridge.audit(models / "org").members]
    assert paths == [str(models / "org" / name) for name in ("nested", "scales.safetensors")]
