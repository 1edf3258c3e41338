"""Configs that were retyped, in ways that our readers forgive."""

import json

import pytest
import transformers
from transformers.quantizers import AutoHfQuantizer

import weighbridge
from tests.support.fixtures import writable_copy
from tests.support.planting import codes_of, edited_json, only

AWQ = "gptq-awq/awq-gemm-w4-g128"


@pytest.mark.parametrize("spell", [float, str])
def test_a_size_that_is_no_integer_passes_for_no_loader(tmp_path, spell):
    folder = writable_copy(AWQ, tmp_path)
    with edited_json(folder) as config:
        config["hidden_size"] = spell(config["hidden_size"])
    with pytest.raises(Exception, match="hidden_size"):
        transformers.AutoConfig.from_pretrained(folder)
    for runtime in (None, "transformers", "vllm", "sglang"):
        report = weighbridge.audit(folder, runtime=runtime)
        assert not report.passed and only(report, "config-invalid").tensor == "hidden_size"
    with pytest.raises(weighbridge.RefusedError, match="hidden_size"):
        weighbridge.convert(folder, tmp_path / "out", runtime="vllm")


@pytest.mark.parametrize(("method", "vllm_loads"), [("AWQ", True), (" awq ", False)])
def test_a_method_in_another_spelling_is_named_and_a_conversion_mends_it(tmp_path, method, vllm_loads):
    folder = writable_copy(AWQ, tmp_path)
    with edited_json(folder) as config:
        config["quantization_config"]["quant_method"] = method
    assert not AutoHfQuantizer.supports_quant_method(config["quantization_config"])
    report = weighbridge.audit(folder, runtime="transformers")
    assert not report.passed and "config-misread-by-loader" in codes_of(report)
    assert weighbridge.audit(folder, runtime="vllm").passed == vllm_loads
    assert weighbridge.convert(folder, tmp_path / "out", "awq").passed
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert AutoHfQuantizer.supports_quant_method(written["quantization_config"])
