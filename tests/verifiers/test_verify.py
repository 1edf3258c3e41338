"""A run passes only if everything that was asked for ran."""

import hashlib
import threading

import pytest
import transformers

import weighbridge
from tests.support.checkpoints import dense_llama
from tests.support.planting import codes_of, edited_json, edited_tensors
from weighbridge.storage import digests
from weighbridge.verifiers import weights


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--checks", "audit,forward"), "forward: the checkpoint has no quantized modules"),
        (("--checks", "weights,kv"), "could not run (kv: "),
        (("--text", "sample.txt"), "the model or kv check"),
        (("--checks", "weights", "--max-tokens", "64"), "--max-tokens applies to"),
        (("--checks", "weights", "--tensor-parallel", "2"), "--tensor-parallel applies to"),
        (("--checks", "audit", "--layers", "q_proj"), "--layers applies to"),
        (("--checks", "model", "--backend", "triton"), "--backend applies to"),
        (("--checks", "model", "--runtime", "vllm"), "--runtime applies to"),
        (("--kernel-source", "."), "sidecar-pins check, which did not run"),
    ],
)
def test_what_was_asked_for_and_did_not_run_is_an_error(cli, tmp_path, flags, message):
    dense = dense_llama(tmp_path / "dense", layers=1)
    code, _, errors = cli("verify", dense, "--against", dense, *flags)
    assert code == 2 and message in errors


def test_a_failure_is_reported_though_another_check_could_not_run(cli, tmp_path):
    first, second = (dense_llama(tmp_path / str(seed), layers=1, seed=seed) for seed in (0, 1))
    assert cli("verify", first, "--against", second, "--checks", "weights,forward")[0] == 1


def test_a_model_that_cannot_be_run_hides_no_other_result(cli, tmp_path):
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = transformers.WhisperConfig(d_model=48, max_source_positions=8, max_target_positions=8, **layers)
    dense, path = tmp_path / "whisper", tmp_path / "report.json"
    transformers.WhisperForConditionalGeneration(config).save_pretrained(dense)
    code, output, errors = cli(
        "verify", dense, "--against", dense, "--checks=audit,weights,model", "--report", path
    )
    statuses = {"audit": "passed", "weights": "passed", "model": "skipped"}
    assert code == 2 and "whisper" in errors and "PASS" not in output
    assert statuses.items() <= {tuple(line.split()[:2]) for line in output.splitlines()}
    assert cli("gate", path, "--checkpoint", dense)[0] == 1
    with pytest.raises(weighbridge.UnsupportedError) as caught:
        weighbridge.verify(dense, dense, checks=list(statuses))
    assert {name: caught.value.report.check(name).status for name in statuses} == statuses
    assert not caught.value.report.passed


def test_a_default_check_that_gives_up_is_no_pass_and_hides_no_failure(tmp_path, monkeypatch):
    def give_up(job):
        raise weighbridge.UnsupportedError("no kernel")

    monkeypatch.setattr("weighbridge.verifiers.forward.check_forward", give_up)
    first, second = (dense_llama(tmp_path / str(seed), layers=1, seed=seed) for seed in (0, 1))
    with pytest.raises(weighbridge.UnsupportedError, match="no kernel"):
        weighbridge.verify(first, first)
    report = weighbridge.verify(first, second)
    assert (report.check("weights").status, report.check("forward").summary) == ("failed", "no kernel")


def test_layers_that_no_check_looked_at_are_an_error(cli, tmp_path):
    code, _, errors = cli("verify", dense_llama(tmp_path / "dense", layers=1), "--layers", "q_proj")
    assert code == 2 and "--layers applies to" in errors


def test_a_config_that_no_reader_understands_hides_no_other_finding(tmp_path):
    folder = dense_llama(tmp_path / "dense", layers=1)
    with edited_json(folder) as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": "four"}
    (folder / "tokenizer.json").write_text("{")
    report = weighbridge.verify(folder)
    assert codes_of(report) == codes_of(weighbridge.audit(folder)) > {"json-invalid"}


@pytest.mark.parametrize("command", [weighbridge.verify, weighbridge.audit])
def test_a_shard_that_changes_before_it_is_hashed_gets_no_report(tmp_path, monkeypatch, command):
    folder = dense_llama(tmp_path / "dense", layers=1)

    def overwrite(*arguments):
        with edited_tensors(folder) as tensors:
            tensors["model.norm.weight"][0] = float("nan")
        return {}

    monkeypatch.setattr("weighbridge.reports.assembly.digest_files", overwrite)
    with pytest.raises(weighbridge.WeighbridgeError, match="changed while it was being checked"):
        command(folder, report=tmp_path / "report.json")
    assert not (tmp_path / "report.json").exists()


def test_a_report_never_takes_the_place_of_a_config(cli, tmp_path):
    folder = dense_llama(tmp_path / "dense", layers=1)
    assert cli("verify", folder, "--report", folder / "config.json")[0] == 2
    assert weighbridge.audit(folder).passed


@pytest.mark.usefixtures("many_cores")
def test_both_checkpoints_are_hashed_at_once_and_beside_the_checks(monkeypatch, tmp_path):
    own, other = dense_llama(tmp_path / "own", layers=1), dense_llama(tmp_path / "other", layers=2)
    all_three, digest_file, check = (
        threading.Barrier(3, timeout=30),
        digests.digest_file,
        weights.check_weights,
    )

    def digest_in_company(path):
        if path.suffix == ".safetensors":
            all_three.wait()
        return digest_file(path)

    def check_in_company(job):
        all_three.wait()
        return check(job)

    monkeypatch.setattr(digests, "digest_file", digest_in_company)
    monkeypatch.setattr(weights, "check_weights", check_in_company)
    report = weighbridge.verify(own, other, checks="weights", workers=3, report=tmp_path / "report.json")
    for subject, folder in ((report.checkpoint, own), (report.reference, other)):
        wanted = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
        assert subject.files["model.safetensors"] == wanted


@pytest.mark.parametrize("given", ["changed", "changed/", "changed/config.json"])
def test_a_report_names_files_by_the_path_that_was_given(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    for name in ("reference", "changed"):
        dense_llama(tmp_path / name, layers=1)
    with edited_tensors(tmp_path / "changed") as tensors:
        tensors["model.norm.weight"] += 1
    report = weighbridge.verify(given, "reference", checks="weights", report="report.json")
    assert {finding.file for finding in report.findings} - {None} == {"changed/model.safetensors"}
    assert str(tmp_path) not in (tmp_path / "report.json").read_text()
