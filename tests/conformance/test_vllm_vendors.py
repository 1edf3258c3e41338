"""Mixed ModelOpt as we write it, and what ModelOpt and auto-round wrote, in vLLM's own load."""

import pytest

import weighbridge
from tests.conformance import corpus, loaders
from tests.support.fixtures import fixture

pytestmark = pytest.mark.conformance

MODEL_TYPES = ("llama", "qwen3_moe", "qwen3_5_moe", "qwen3_vl", "nemotron_h", "llama4_text", "llama4")
EXPORTS = (
    "vendor/modelopt-mixed-moe",
    "vendor/modelopt-nvfp4-llama4-stacked",
    "vendor/modelopt-w4a16-awq",
    "vendor/auto-round-awq-asym",
    "vendor/auto-round-plain-w3-asym",
    "variants/modelopt-gpt-oss-mixed",
    "variants/auto-round-nvfp4",
    "variants/auto-round-short-group",
)


def is_whole(answer):
    return answer["loads"] and not answer.get("unwritten") and not answer.get("unread")


def mixed(model_type, root):
    first, both = root / f"{model_type}-fp8", root / f"{model_type}-mixed"
    source = corpus.source_of(model_type, root)
    weighbridge.convert(source, first, "modelopt", scheme="fp8", include=r"\.[qkvo]_proj")
    weighbridge.convert(first, both, "modelopt", scheme="nvfp4", include=r"(gate|up|down)_proj")
    assert "MIXED_PRECISION" in (both / "hf_quant_config.json").read_text()
    return both


def test_what_we_write_loads_and_the_audit_agrees_on_the_exports(tmp_path):
    written = [mixed(model_type, tmp_path) for model_type in MODEL_TYPES]
    for name in EXPORTS[:2]:
        written.append(tmp_path / fixture(name).name)
        weighbridge.convert(fixture(name), written[-1], "modelopt")
    folders = [*written, *map(fixture, EXPORTS)]
    for folder, answer in zip(folders, loaders.ask("vllm", folders), strict=True):
        assert is_whole(answer) or folder not in written, answer
        assert weighbridge.audit(folder, runtime="vllm").passed == is_whole(answer), answer
