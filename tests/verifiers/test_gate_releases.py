"""Gating a release where it lies: in a folder, on the Hub, or with a report that was never saved."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import weighbridge
from tests.support import range_hub
from tests.support.checkpoints import dense_llama
from tests.support.fixtures import fixture, writable_copy
from tests.support.planting import codes_of, edited_json, only
from tests.support.range_hub import COMMIT, REPOSITORY, serving
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.hub import hashes

SOURCE = "compressed-tensors/w4a16-g128-sharded"
CHECKS = "audit,weights"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "model"
    weighbridge.convert(fixture(SOURCE), folder, "humming", report=folder / "report.json")
    return folder


@pytest.fixture
def model(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "model")


@pytest.fixture
def hub(model, monkeypatch):
    with serving(model, monkeypatch) as server:
        yield server


def verify(model, *names, **options):
    reports = [model / name for name in names]
    return weighbridge.verify(model, fixture(SOURCE), **{"checks": CHECKS, "report": reports} | options)


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


def add_what_publishing_adds(model):
    (model / ".cache/huggingface/download").mkdir(parents=True)
    for name in (".gitattributes", "README.md", "model.sig", ".cache/huggingface/download/x.metadata"):
        (model / name).write_text("added later")


def test_the_report_is_found_inside_a_folder(cli, model):
    code, out, _ = cli("gate", model)
    assert code == 0 and f"report: {model / 'report.json'}" in out
    for _ in range(2):
        verify(model, "report.json", "report.html", "ci/junit.xml")
        assert weighbridge.gate(model).findings == []
    add_what_publishing_adds(model)
    assert weighbridge.gate(model).findings == []
    assert only(weighbridge.gate(model, policy={"editable_files": []}), "file-added").file == "README.md"
    flip_a_bit(model / "model.safetensors")
    assert only(weighbridge.gate(model), "file-changed").file == "model.safetensors"


def test_the_latest_report_counts_whatever_its_verdict(model):
    verify(model, "ci/partial.json", layers=r"layers\.0\.")
    assert codes_of(weighbridge.gate(model)) == {"coverage-too-low"}
    verify(model, "report.json")
    assert weighbridge.gate(model).passed


def test_no_report_is_guessed_at(cli, model, tmp_path):
    assert "--checkpoint" in cli("gate", model / "report.json")[2]
    (model / "report.json").rename(tmp_path / "first.json")
    assert "holds no JSON report" in cli("gate", model)[2]
    verify(model, "second.json")
    shutil.copy(tmp_path / "first.json", model)
    assert "several reports (first.json, second.json)" in cli("gate", model)[2]
    (model / "first.json").unlink()
    (model / "second.json").write_text('{"schema_version": 1, "ver')
    code, _, err = cli("gate", model)
    assert code == 2 and "second.json: not valid JSON" in err


@pytest.mark.parametrize("name", ["generation_config.json", "special_tokens_map.json", "sub/tokenizer.json"])
def test_a_file_that_loaders_read_is_not_excused_for_being_the_report(model, name):
    (model / name).parent.mkdir(exist_ok=True)
    (model / "report.json").rename(model / name)
    assert only(weighbridge.gate(model / name, model), "file-added").file == name
    freed = weighbridge.gate(model / name, model, policy={"editable_files": ["*.json"]})
    assert freed.passed and only(freed, "file-unchecked").file == name


@pytest.mark.parametrize("name", ["extra.pt", "pytorch_model.bin", "model.gguf", "generation_config.json"])
def test_a_file_that_a_loader_may_take_cannot_be_added_later(model, name):
    (model / name).write_text('{"eos_token_id": 7}')
    assert [finding.file for finding in weighbridge.gate(model).findings] == [name]
    assert not weighbridge.gate(model).passed


def test_weights_that_the_report_hashed_and_no_check_read_are_named(model):
    (model / "pytorch_model.bin").write_text("other weights")
    result = weighbridge.gate(verify(model))
    assert result.passed and only(result, "file-unchecked").file == "pytorch_model.bin"


def test_the_unsaved_report_of_a_conversion_to_one_file(tmp_path):
    report = weighbridge.convert(fixture("gguf-mlx/llama-q4_0.gguf"), tmp_path / "new.gguf")
    assert weighbridge.gate(report).findings == []
    flip_a_bit(tmp_path / "new.gguf")
    assert codes_of(weighbridge.gate(report)) == {"file-changed"}


def test_a_single_file_has_its_report_beside_it(tmp_path, monkeypatch):
    source = fixture("gguf-mlx/llama-q4_0.gguf")
    for name in ("a", "b"):
        weighbridge.convert(source, tmp_path / f"{name}.gguf", report=tmp_path / f"{name}.json")
    flip_a_bit(tmp_path / "b.gguf")
    with serving(tmp_path, monkeypatch):
        for folder in (tmp_path, REPOSITORY):
            assert weighbridge.gate(f"{folder}/a.gguf").passed
            assert codes_of(weighbridge.gate(f"{folder}/b.gguf")) == {"file-changed"}


def test_a_hub_model_is_gated_without_its_weights(cli, model, hub, converted):
    add_what_publishing_adds(model)
    (model / "empty.sig").touch()
    code, out, _ = cli("gate", REPOSITORY)
    assert code == 0 and f"commit {COMMIT}" in out
    assert weighbridge.gate(converted / "report.json", REPOSITORY).passed
    assert weighbridge.gate(converted, REPOSITORY).passed
    flip_a_bit(model / "model.safetensors")
    with edited_json(model) as config:
        config["rms_norm_eps"] = 1
    (model / "weighbridge.json").unlink()
    (model / "pytorch_model.bin").write_text("other weights")
    findings = weighbridge.gate(REPOSITORY).findings
    assert {(each.code, file) for each in findings for file in (each.file, *each.examples)} == {
        ("file-changed", "model.safetensors"),
        ("file-changed", "config.json"),
        ("file-removed", "weighbridge.json"),
        ("file-added", "pytorch_model.bin"),
    }
    assert not hub.asked_for & {"model.safetensors", "pytorch_model.bin"}


def test_a_model_in_a_subfolder_of_a_repository(model, monkeypatch):
    with serving(model.parent, monkeypatch):
        assert weighbridge.gate(f"{REPOSITORY}/model").passed
        with pytest.raises(WeighbridgeError, match="holds no JSON report"):
            weighbridge.gate(REPOSITORY)


def test_weights_that_a_mirror_lists_no_hash_for_have_not_passed(model, hub, monkeypatch):
    monkeypatch.setattr(range_hub, "_sibling", lambda name, file: {"rfilename": name})
    assert weighbridge.gate(REPOSITORY).passed
    monkeypatch.setattr(hashes, "_FETCHED_BYTES", (model / "model.safetensors").stat().st_size - 1)
    assert only(weighbridge.gate(REPOSITORY), "file-unhashable").file == "model.safetensors"


def test_the_manuals_signing_commands_run(converted, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "gate.md").read_text(encoding="utf-8")
    sign, check = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    model = shutil.copytree(converted, tmp_path / "model")

    def run(script):
        commands = f'set -e; PATH="{Path(sys.executable).parent}:$PATH"\n{script}'
        return subprocess.run(["bash", "-c", commands], cwd=tmp_path, capture_output=True, text=True)

    assert (done := run(sign)).returncode == 0, done.stderr
    (model / ".cache").mkdir()
    for name in (".gitattributes", ".cache/download.metadata"):
        (model / name).write_text("from the Hub")
    assert (done := run(check)).returncode == 0 and "PASS" in done.stdout, done.stderr
    carried = weighbridge.convert(model, tmp_path / "next", "compressed-tensors")
    assert carried.passed and not (tmp_path / "next" / "model.sig").exists()
    (model / "report.json").write_text((model / "report.json").read_text() + " ")
    assert "Verification failed" in (done := run(check)).stderr + done.stdout and done.returncode


def test_a_turboquant_folder_is_not_its_source_though_the_weight_files_are(tmp_path):
    first, source, model, twin = (tmp_path / name for name in ("first", "source", "model", "twin"))
    dense_llama(first)
    weighbridge.convert(first, source, "dense")
    weighbridge.convert(source, model, "turboquant")
    assert (model / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()
    shutil.copytree(model, twin)

    def codes(path, against):
        report = weighbridge.verify(path, against, checks=CHECKS, report=tmp_path / "report.json")
        return codes_of(weighbridge.gate(report, path))

    assert codes(model, source) == set()
    (twin / "weighbridge.json").unlink()
    assert codes(twin, source) == set()
    for itself in (model, twin, model / "model.safetensors"):
        assert codes(model, itself) == {"reference-is-checkpoint"}
    assert codes(source, model) == {"reference-is-checkpoint"}


def test_a_report_that_was_never_saved(tmp_path):
    model = tmp_path / "model"
    converted = weighbridge.convert(fixture(SOURCE), model, "humming")
    policy = {"min_fidelity": "exact", "limits": {"weights": {"other_tensors": {"min": 1}}}}
    for report in (converted, verify(model)):
        assert weighbridge.gate(report, model, policy=policy).passed and not report.checkpoint.files
    assert weighbridge.gate(weighbridge.audit(model), policy={"required_checks": ["audit"]}).passed
    copy = shutil.copytree(model, tmp_path / "copy")
    assert weighbridge.gate(report, copy).passed
    flip_a_bit(copy / "model.safetensors")
    assert codes_of(weighbridge.gate(report, copy)) == {"file-changed"}
    moved = model.rename(tmp_path / "moved")
    assert weighbridge.gate(report, moved).passed
    before = (moved / "model.safetensors").stat()
    flip_a_bit(moved / "model.safetensors")
    os.utime(moved / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    (moved / "tokenizer.json").write_text("{}")
    assert codes_of(weighbridge.gate(report, moved)) == {"file-changed", "file-added"}


def test_an_unsaved_report_proves_no_more_than_a_saved_one(model):
    itself = weighbridge.verify(model, model, checks=CHECKS)
    assert codes_of(weighbridge.gate(itself)) == {"reference-is-checkpoint"}
    of_headers = weighbridge.audit(model, headers_only=True)
    assert codes_of(weighbridge.gate(of_headers, policy={"required_checks": ["audit"]})) == {"hashes-missing"}


@pytest.mark.parametrize(("policy", "complaint"), [({}, "empty"), ({"min_fidelty": 1}, "mean min_fidelity")])
def test_a_faulty_dict_is_no_policy(model, policy, complaint):
    with pytest.raises(WeighbridgeError, match=complaint):
        weighbridge.gate(model, policy=policy)


def test_names_that_are_not_utf8(cli, tmp_path):
    one, other, folder, stem = map(
        os.fsdecode, (b"caf\xe9.txt", b"caf\xe8.txt", b"mod\xe8le", b"r\xe9sum\xe9")
    )
    source, model = writable_copy(SOURCE, tmp_path), tmp_path / folder
    for name in (one, other, f"{stem}.gguf"):
        (source / name).write_bytes(os.fsencode(name))
    reports = [model / f"{stem}{suffix}" for suffix in (".json", ".md", ".xml", ".html")]
    assert weighbridge.convert(source, model, "humming", report=reports).passed
    assert cli("gate", model)[0] == 0
    report = weighbridge.verify(model, source, checks=CHECKS, report=reports)
    assert weighbridge.read_report(reports[0]) == report and {one, other} < report.checkpoint.files.keys()
    assert cli("gate", model)[0] == cli("report", reports[0])[0] == 0
    assert all(r"\udce9.txt" in path.read_text() for path in reports if path.suffix != ".xml")
    assert weighbridge.convert(model, tmp_path / "next", "dense").passed
    (model / one).write_text("changed")
    code, out, _ = cli("gate", model)
    assert code == 1 and r"[file-changed] caf\udce9.txt" in out


@pytest.mark.parametrize("revision", ["", "@main"])
def test_a_report_that_is_named_on_the_hub_is_the_one_that_counts(model, hub, revision):
    verify(model, "partial.json", layers=r"layers\.0\.")
    verify(model, "report.json")
    assert weighbridge.gate(f"{REPOSITORY}/report.json{revision}").passed
    assert "coverage-too-low" in codes_of(weighbridge.gate(f"{REPOSITORY}/partial.json{revision}"))
    with pytest.raises(WeighbridgeError, match=r"no JSON report of Weighbridge named other\.json"):
        weighbridge.gate(f"{REPOSITORY}/other.json{revision}")


def test_another_programs_json_is_not_blamed_for_a_missing_report(model):
    (model / "report.json").unlink()
    (model / "modules.json").write_text("[]")
    with pytest.raises(WeighbridgeError, match="holds no JSON report"):
        weighbridge.gate(model)
