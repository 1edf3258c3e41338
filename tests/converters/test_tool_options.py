"""The options that the original tools have: GPTQ's damping, and those of the KV cache and its sidecar."""

import json

import pytest
import torch
import transformers

import weighbridge
from tests.support.checkpoints import codes_of, dense_llama, stored_bytes
from tests.support.models import edit_config, save_model
from weighbridge import TurboQuantCache, WeighbridgeError
from weighbridge.verifiers.model.text import BUILT_IN_TEXT

W4 = {"to": "compressed-tensors", "scheme": "w4a16-g32"}
GPTQ = W4 | {"calibration": BUILT_IN_TEXT, "calibration_tokens": 512}
FUSED, TURBOKV = {"to": "turboquant"}, {"to": "turboquant", "sidecar": "turbokv"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=True, num_hidden_layers=1)


def sidecar(folder):
    return json.loads((folder / "fused_turboquant.json").read_text())


def test_more_damping_keeps_the_weights_nearer_to_the_source(model, tmp_path):
    errors = {}
    for damping in (None, 0.01, 1):
        report = weighbridge.convert(model, tmp_path / str(damping), **GPTQ, damping=damping)
        assert "hessian-singular" not in codes_of(report, "warning")
        errors[damping] = report.check("weights").figures["relative_error"]
    assert stored_bytes(tmp_path / "None") == stored_bytes(tmp_path / "0.01")
    assert errors[1] < 0.95 * errors[0.01]
    with pytest.raises(WeighbridgeError, match="every layer keeps its own"):
        weighbridge.convert(tmp_path / "1", tmp_path / "again", **GPTQ, damping=0.1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (W4 | {"damping": 0.1}, "need --calibration"),
        (GPTQ | {"damping": 0.1, "method": "rtn"}, "uses none"),
        *((GPTQ | {"damping": value}, "must be between") for value in (0, -1, 2, float("nan"))),
        (W4 | {"head_dim": 16}, "turboquant alone"),
        (W4 | {"sidecar_calibration": "a.jsonl"}, "turboquant alone"),
        (FUSED | {"head_dim": 0}, "positive"),
        (FUSED | {"head_dim": 32}, "heads have 16 channels"),
        (TURBOKV | {"head_dim": 16}, "applies to --sidecar fused"),
        (FUSED | {"calibration_samples": 4}, "name that too"),
        (FUSED | {"sidecar_calibration": " "}, "names no file"),
        (FUSED | {"sidecar_calibration": "a", "calibration_samples": 0}, "positive"),
        (TURBOKV | {"sidecar_calibration": "a.jsonl"}, "Give those with --skip-layers"),
    ],
)
def test_an_option_that_is_wrong_or_idle_is_refused(model, tmp_path, options, cause):
    with pytest.raises(WeighbridgeError, match=cause):
        weighbridge.convert(model, tmp_path / "out", **options)


def test_a_sidecar_records_its_calibration_and_head_size_and_keeps_them(cli, model, tmp_path):
    flags = ("--head-dim", 16, "--sidecar-calibration", tmp_path / "chat.jsonl", "--calibration-samples", 64)
    assert cli("convert", model, tmp_path / "first", "--to", "turboquant", *flags)[0] == 0
    assert weighbridge.convert(tmp_path / "first", tmp_path / "second", **FUSED, kv_bits=3).passed
    for written in map(sidecar, (tmp_path / "first", tmp_path / "second")):
        assert (written["calibration_file"], written["calibration_samples"]) == ("chat.jsonl", 64)
        assert written["head_dim"] == written["recipe"]["head_dim"] == 16


def test_a_head_size_that_the_config_lacks_is_held_against_the_tensors(tmp_path):
    source = dense_llama(tmp_path / "dense")
    edit_config(source, model_type="own", hidden_size=256, rope_theta=10000.0)
    for head_dim in (None, 32):
        with pytest.raises(WeighbridgeError, match="--head-dim"):
            weighbridge.convert(source, tmp_path / "out", **FUSED, head_dim=head_dim)
    weighbridge.convert(source, tmp_path / "out", **FUSED, head_dim=64, verify=False)
    assert sidecar(tmp_path / "out")["head_dim"] == 64
    report = weighbridge.audit(tmp_path / "out")
    assert report.check("sidecar-config").status == report.check("sidecar-tensors").status == "passed"


@pytest.mark.parametrize(
    ("options", "outliers"),
    [
        ({}, [1, 2, 3]),
        ({"outlier_threshold": 1.5}, [0, 1, 2, 3]),
        ({"outlier_threshold": 7}, [2, 3]),
        ({"max_outlier_share": 0.04}, [3]),
    ],
)
def test_the_mixed_mode_takes_the_outliers_that_its_options_define(options, outliers):
    keys = torch.ones(1, 1, 4, 32)
    keys[..., :4] = torch.tensor([2.0, 5.0, 10.0, 20.0])
    cache = TurboQuantCache(transformers.LlamaConfig(num_hidden_layers=1), mode="mixed", **options)
    cache.update(keys, keys, 0)
    assert cache.layers[0].streams[0].codec.outliers.tolist() == outliers


@pytest.mark.parametrize(
    "options",
    [
        {"outlier_threshold": 3.0, "mode": "mse"},
        {"max_outlier_share": 0.25, "mode": "paper"},
        *({"outlier_threshold": value} for value in (0.5, float("nan"), float("inf"))),
        *({"max_outlier_share": value} for value in (0, 0.6, float("nan"))),
    ],
)
def test_an_outlier_option_that_is_wrong_or_idle_is_refused(options):
    with pytest.raises(WeighbridgeError, match=next(iter(options))):
        TurboQuantCache(transformers.LlamaConfig(num_hidden_layers=1), **{"mode": "mixed"} | options)
