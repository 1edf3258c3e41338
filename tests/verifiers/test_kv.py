import pytest
import torch

import weighbridge
from tests.support.models import save_model
from tests.support.sidecars import FUSED, TURBOKV, edit
from weighbridge.inference.kv_cache import Stream
from weighbridge.kernels.kv.codec import MseCodec, triton_runs_on
from weighbridge.verifiers.kv.probe import Probe


def with_sidecar(tmp_path, architecture="llama", settings=None, name="out", **options):
    if not (tmp_path / "dense").exists():
        save_model(tmp_path / "dense", architecture, tokenizer=True, **(settings or {"head_dim": 64}))
    weighbridge.convert(tmp_path / "dense", tmp_path / name, to="turboquant", verify=False, **options)
    return tmp_path / name


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_sidecar(tmp_path_factory.mktemp("kv"))


def run(path, **options):
    report = weighbridge.verify(path, checks="kv", max_tokens=32, **options)
    return report.check("kv"), {(each.code, each.severity) for each in report.findings}


def test_the_figures_of_a_sound_cache(model):
    check, findings = run(model)
    assert check.status == "passed" and not findings
    assert [(layer.module, layer.scheme) for layer in check.layers] == [
        (f"model.layers.{index}.self_attn", "k4v4") for index in range(2)
    ]
    for figures in (layer.figures for layer in check.layers):
        assert figures["lower_bound"] < figures["key_distortion"] < figures["upper_bound"]
        assert figures["lower_bound"] < figures["value_distortion"] < figures["upper_bound"]
        assert 0.02 < figures["relative_error"] < 0.25 and figures["kernel_error"] < 1e-5
    assert (check.figures["bytes_per_token"], check.figures["dense_bytes_per_token"]) == (8 * 36, 8 * 128)
    coarse, _ = run(with_sidecar(model.parent, name="coarse", kv_bits=3))
    assert 0 < 2 * check.figures["kl"] < coarse.figures["kl"]


def test_keys_only_and_a_choice_of_layers(model):
    check, _ = run(with_sidecar(model.parent, name="keys", keys_only=True), layers=r"layers\.1\.")
    [layer] = check.layers
    assert (layer.scheme, check.layers_total, check.figures["bytes_per_token"]) == (
        "k4v16",
        2,
        4 * (36 + 128),
    )
    assert "value_distortion" not in layer.figures


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "gpt_neox"])
def test_other_kinds_of_attention(tmp_path, architecture):
    check, _ = run(
        with_sidecar(tmp_path, architecture, {"use_cache": True}, sidecar="turbokv", skip_layers=[])
    )
    assert check.status == "passed" and check.figures["kl"] > 0
    assert [0 < layer.figures["relative_error"] < 0.3 for layer in check.layers] == [True, True]


def test_triton_kernels_are_checked_when_asked_for(model):
    if not triton_runs_on(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        pytest.skip("needs Triton")
    check, _ = run(model, backend="triton")
    assert (check.status, check.backend) == ("passed", "triton")


@pytest.mark.parametrize(("bits", "severity"), [(4, "warning"), (2, "error")])
def test_turbokvs_broken_codebook_shows(tmp_path, bits, severity):
    path = with_sidecar(tmp_path, settings={"head_dim": 256}, sidecar="turbokv", kv_bits=bits)
    check, findings = run(path)
    assert ("kv-distortion", severity) in findings and (check.status == "failed") == (severity == "error")


@pytest.mark.parametrize("stage", ["_encode", "_decode", "_scores"])
def test_a_wrong_kernel_fails(model, monkeypatch, stage):
    right = getattr(MseCodec, stage)

    def wrong(*arguments):
        result = right(*arguments)
        result[..., 0] = 0
        return result

    monkeypatch.setattr(MseCodec, stage, wrong)
    check, findings = run(model)
    assert check.status == "failed" and ("kv-kernel-mismatch", "error") in findings


def test_a_cache_that_spoils_its_history_fails(model, monkeypatch):
    right = Stream.unpack

    def unpack(self, stored, new, residual_length):
        if new.shape[-2] == 1:
            stored[..., :32] += 37
        return right(self, stored, new, residual_length)

    monkeypatch.setattr(Stream, "unpack", unpack)
    assert run(model)[1] == {("kv-history-changed", "error"), ("kv-drift", "error")}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_keys_that_are_not_finite_fail(model, monkeypatch):
    right = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, inputs: right(self, inputs) * 1e30)
    check, findings = run(model)
    assert check.status == "failed" and ("kv-not-finite", "error") in findings


def test_without_a_usable_sidecar(tmp_path):
    path = with_sidecar(tmp_path)
    assert weighbridge.verify(tmp_path / "dense").check("kv").status == "skipped"
    edit(path / FUSED, {"n_kv_heads": 4})
    check, findings = run(path)
    assert check.status == "failed" and findings == {("sidecar-geometry", "error")}


def test_a_cache_that_cannot_be_built_leaves_the_other_checks_their_report(tmp_path):
    path = with_sidecar(tmp_path, settings={"head_dim": 24}, sidecar="turbokv")
    edit(path / TURBOKV, {"skip_layers": [7]})
    assert {each.code for each in weighbridge.verify(path).findings} == {
        "sidecar-skip-layers",
        "sidecar-unusable",
    }
    edit(path / TURBOKV, {"skip_layers": []})
    edit(path / "config.json", {"model_type": "other"})
    report = weighbridge.verify(path)
    assert report.passed and report.check("kv").status == "skipped"


def test_an_attention_output_that_is_not_measured_is_reported(model, monkeypatch):
    monkeypatch.setattr(Probe, "_repeat", lambda *arguments: None)
    assert run(model)[1] == {("kv-attention-unmeasured", "warning")}
