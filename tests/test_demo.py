"""The main job, on a real model."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weighbridge
from tests.support.checkpoints import stored_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.network
TEXT = (
    "The river rose through the night, and by morning the farmers had moved their cattle to the hills. "
    "Paris is the capital of France, and Berlin is the capital of Germany. Water boils at one hundred "
    "degrees, and freezes at zero. She opened the window, sat down at the table and began to write a letter."
)


def load(path):
    model, loading = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model, AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def predictions(model, tokenizer):
    return model(**tokenizer(TEXT, return_tensors="pt")).logits[0].float().log_softmax(-1)


def answer(model, tokenizer):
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
    assert "Paris" in answer(*load(back))


# The limits are for the worst layer's relative error, and for the mean KL divergence from the original.
# Three bits leave 0.19 of a normal distribution. With its largest weights clipped, the KL is about 7.
@pytest.mark.parametrize(
    ("middle", "to", "options", "most_error", "most_kl"),
    [
        ("mlp.pt", "rotorquant", {"scheme": "rotorquant", "include": "mlp"}, 0.2, 2.5),
        ("fp4.pt", "nvfp4", {"scheme": "nvfp4"}, 0.1, 0.8),
    ],
)
def test_a_research_format_reaches_transformers(tmp_path, middle, to, options, most_error, most_kl):
    report = weighbridge.convert(MODEL, tmp_path / middle, to, **options)
    errors = [layer.figures.get("relative_error", 0) for layer in report.check("weights").layers]
    assert report.passed and 0 < max(errors) < most_error
    base, lossy = (MODEL, False) if to == "nvfp4" else (None, True)
    assert weighbridge.convert(
        tmp_path / middle, tmp_path / "out", "compressed-tensors", base=base, allow_lossy=lossy
    ).passed
    loaded = load(tmp_path / "out")
    wanted, found = predictions(*load(MODEL)), predictions(*loaded)
    assert (wanted.exp() * (wanted - found)).sum(-1).mean() < most_kl
    assert re.search("Paris|France", answer(*loaded))
