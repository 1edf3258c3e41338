"""The main job, on a real model."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import weighbridge
from tests.support.checkpoints import stored_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.network


def answer(path):
    model, loading = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    tokenizer = AutoTokenizer.from_pretrained(path)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])


def test_to_humming_and_back_keeps_every_byte_and_the_answer(tmp_path):
    w4, humming, back = (tmp_path / name for name in ("w4", "humming", "back"))
    assert weighbridge.convert(MODEL, w4, "compressed-tensors", scheme="w4a16-g64").passed
    assert weighbridge.convert(w4, humming, "humming").fidelity == "exact"
    assert weighbridge.convert(humming, back, "compressed-tensors").fidelity == "exact"
    assert stored_bytes(back) == stored_bytes(w4)
    assert "Paris" in answer(back)


@pytest.mark.parametrize(
    ("middle", "to", "options"),
    [
        ("mlp.pt", "rotorquant", {"scheme": "rotorquant", "include": "mlp"}),
        ("fp4.pt", "nvfp4", {"scheme": "nvfp4"}),
    ],
)
def test_a_research_format_reaches_transformers(tmp_path, middle, to, options):
    assert weighbridge.convert(MODEL, tmp_path / middle, to, **options).passed
    base, lossy = (MODEL, False) if to == "nvfp4" else (None, True)
    assert weighbridge.convert(
        tmp_path / middle, tmp_path / "out", "compressed-tensors", base=base, allow_lossy=lossy
    ).passed
    assert "France" in answer(tmp_path / "out")
