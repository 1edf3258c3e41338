"""The serve check. tests/conformance runs it through vLLM on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import weighbridge
from tests.support import fixtures
from tests.support.models import edit_config, save_model
from weighbridge.runtimes.transformers import Transformers
from weighbridge.runtimes.transformers.engine import score_here

CT = "compressed-tensors"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    assert weighbridge.convert(
        save_model(folder / "dense", tokenizer=True), folder / "w4", CT, scheme="w4a16-g32"
    ).passed
    return folder / "w4"


@pytest.fixture
def serve(monkeypatch):
    """The check through transformers in this process, after `change` has had its way with the logprobs."""

    def run(path, change=lambda logprobs: logprobs, **options):
        def score(_, request):
            scores = score_here(request)
            return replace(scores, logprobs=change(scores.logprobs))

        monkeypatch.setattr(Transformers, "score", score)
        return weighbridge.verify(path, checks="serve", runtime="transformers", max_tokens=128, **options)

    return run


def codes(report):
    return {finding.code: finding.severity for finding in report.findings if finding.severity != "info"}


def test_the_real_engine_passes_and_a_policy_can_demand_it(quantized, tmp_path, cli):
    import transformers

    saved, policy = tmp_path / "report.json", tmp_path / "policy.toml"
    assert (
        cli("verify", quantized, "--checks", "serve", "--runtime", "transformers", "--report", saved)[0] == 0
    )
    check = weighbridge.read_report(saved).check("serve")
    assert (check.backend, check.engine.version) == (
        "transformers",
        transformers.__version__,
    ) and check.device
    assert any("pack-quantized" in kernel for kernel in check.engine.kernels)
    assert check.figures["distance"] < check.figures["limit"] < check.figures["signal"] / 10

    def gate(runtime):
        policy.write_text(f'required_checks = ["serve"]\n[backends]\nserve = "{runtime}"\n')
        return {finding.code for finding in weighbridge.gate(saved, quantized, policy=policy).findings}

    assert (gate("transformers"), gate("vllm")) == (set(), {"backend-wrong"})
    weighbridge.verify(quantized, checks="audit", report=saved)
    assert gate("transformers") == {"check-missing"}


def test_a_model_that_the_loader_cannot_load_fails(tmp_path, cli):
    source = save_model(tmp_path / "dense", "falcon")
    assert weighbridge.convert(source, tmp_path / "w4", CT, scheme="w4a16-g32").passed
    code, out, _ = cli("verify", tmp_path / "w4", "--checks", "serve", "--runtime", "transformers")
    assert code == 1 and "serve-failed" in out and "passed" not in out


def test_an_absent_runtime_fails_in_the_report(quantized, tmp_path):
    report = weighbridge.verify(quantized, checks="serve", runtime="vllm", runtime_path=tmp_path)
    assert report.check("serve").status == "failed" and codes(report) == {"serve-runtime-absent": "error"}


def test_an_ignored_transform_fails(serve):
    report = serve(fixtures.fixture("compressed-tensors/transform-hadamard-w4a16"))
    assert codes(report)["serve-disagrees"] == "error"


def _late_positions_off(logprobs):
    return logprobs - 0.5 * (np.arange(len(logprobs)) > 0.8 * len(logprobs))[:, None]


def _one_nan(logprobs):
    logprobs[5, 3] = np.nan
    return logprobs


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda logprobs: logprobs * 1.02, "serve-disagrees"),
        (_late_positions_off, "serve-disagrees"),
        (_one_nan, "serve-disagrees"),
        (lambda logprobs: logprobs[:-1], "serve-failed"),
    ],
)
def test_wrong_scores_fail(quantized, serve, change, code):
    assert codes(serve(quantized, change)) == {code: "error"}


def test_a_model_that_hardly_reads_its_text_is_held_to_its_noise_and_no_less(tmp_path, serve):
    from safetensors.torch import load_file, save_file

    source = save_model(tmp_path / "dense")
    tensors = load_file(source / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table.copy_(table[5] + 1e-3 * table)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert weighbridge.convert(source, tmp_path / "w8", CT, scheme="w8a16-g32").passed
    report = serve(tmp_path / "w8")
    assert report.passed and codes(report) == {"serve-insensitive": "warning"}
    assert not serve(tmp_path / "w8", lambda logprobs: logprobs * 1.05).passed
    trial = weighbridge.verify(tmp_path / "w8", source, checks="model", max_tokens=64)
    assert trial.passed and "transformers agrees" in trial.check("model").summary


@pytest.mark.parametrize("name", ["fp8-static-kv", "nvfp4-w4a4", "moe-w4a16"])
def test_rounded_activations_caches_and_routers_are_noise(serve, name):
    assert serve(fixtures.fixture(f"compressed-tensors/{name}")).passed


def test_code_that_a_checkpoint_names_is_not_run(quantized, tmp_path, serve):
    folder = fixtures.writable_copy(quantized, tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert serve(folder).passed and weighbridge.audit(folder, runtime="transformers").passed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": "serve"}, "name it with --runtime"),
        ({"checks": "serve", "runtime": "humming"}, "cannot start humming"),
        ({"runtime": "vllm", "runtime_path": "."}, "--runtime-path applies to the serve check"),
        ({"checks": "serve", "runtime": "transformers", "tensor_parallel": 2}, "--tensor-parallel applies"),
        ({"gpu": "a100"}, "name the runtime"),
    ],
)
def test_options_that_nothing_acts_on_are_usage_errors(quantized, options, message):
    with pytest.raises(weighbridge.WeighbridgeError, match=message):
        weighbridge.verify(quantized, **options)


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_the_time_limit_must_be_a_time(quantized, monkeypatch, seconds):
    monkeypatch.setenv("WEIGHBRIDGE_SERVE_SECONDS", seconds)
    with pytest.raises(weighbridge.WeighbridgeError, match="positive number"):
        weighbridge.verify(quantized, checks="serve", runtime="vllm")
