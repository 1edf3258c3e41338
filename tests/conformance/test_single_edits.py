"""An edit beside the weights fails the default gate if, and only if, it changes what transformers does.

With `-s`, each sweep prints its counts.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from scripts.tiny_models import save_tiny_model
from tests.support import edits
from tests.support.fixtures import writable_copy
from tests.support.models import ARCHITECTURES, save_model
from tests.support.tokenizers import KINDS, save_small_tokenizer
from weighbridge.verifiers.tokenizers import TokenizerFiles, compare_tokenizers

pytestmark = pytest.mark.conformance

# Edits that leave transformers' logits as they were, and that fail on purpose.
STRICTER = {
    "tie_word_embeddings": "vLLM ignores a tied model's stored head; transformers keeps one that differs",
    "model_type": "another family's code computes the same only for some settings and lengths",
    "is_causal": "it has no effect on an encoder, which the config alone does not show",
    "num_experts_per_tok": "transformers' PhiMoE always takes two experts, and vLLM reads the key",
    "reorder_and_upcast_attn": "GPT-2 reads it in eager attention only",
    "config.json:eos_token_id": "SGLang stops at this token too, beside those of generation_config.json",
    "weights.type": "the label contradicts the tensors",
}
REAL_TOKENIZERS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
)


def assert_agreement(results):
    missed, refused = edits.disagreements(results)
    changing = sum(changes for changes, _ in results.values())
    print(f"{len(results)} edits, {changing} with an effect; missed: {missed}; failed without one: {refused}")
    assert 0 < changing < len(results)
    assert not missed
    assert not [edit for edit in refused if not edit.partition("=")[0].endswith(tuple(STRICTER))]


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen2", "gemma2", "gpt2", "gpt_neox", "mixtral", "phimoe", "roberta"]
)
def test_edits_of_the_config(tmp_path, architecture):
    reference = tmp_path / "reference"
    if architecture in ARCHITECTURES:
        save_model(reference, architecture)
    else:
        save_tiny_model(architecture, reference, eos_token_id=2)
    release = edits.resharded(reference)
    assert_agreement(edits.sweep(release, reference, edits.config_edits(release), edits.observe_model))


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        *((name, "pad_token_id", 7) for name in ("camembert", "prophetnet", "xglm", "xlm-roberta", "youtu")),
        ("dory", "initializer_range", 0.3),
        ("opt", "_remove_final_layer_norm", True),
    ],
)
def test_a_setting_that_is_incidental_elsewhere(tmp_path, model_type, key, value):
    reference = save_tiny_model(model_type, tmp_path / "reference")
    edit = edits.Edit("config.json", (key,), value)
    results = edits.sweep(edits.resharded(reference), reference, [edit], edits.observe_model)
    assert results == {str(edit): (True, False)}


@pytest.mark.parametrize("kind", KINDS)
def test_edits_of_the_tokenizer(tmp_path, kind):
    reference = save_small_tokenizer(save_model(tmp_path / "reference"), kind)
    release = edits.resharded(reference)
    observe = partial(edits.observe_tokenizer, words=edits.words_of(release))
    assert_agreement(edits.sweep(release, reference, edits.tokenizer_edits(release), observe))


@pytest.mark.parametrize("name", ["w4a16-asym-g32", "fp8-static-kv"])
def test_edits_of_the_quantization_config(tmp_path, name):
    reference = writable_copy(f"compressed-tensors/{name}", tmp_path)
    release = shutil.copytree(reference, tmp_path / "release")
    edits.Edit("config.json", ("made_with",), "a tool").apply(release)
    assert_agreement(edits.sweep(release, reference, edits.quantization_edits(release), edits.observe_model))


@pytest.mark.network
@pytest.mark.parametrize("model", REAL_TOKENIZERS)
def test_a_real_tokenizer_passes_when_saved_again_and_fails_when_damaged(tmp_path, model):
    patterns = {"allow_patterns": ["*.json", "*.txt", "*.model"], "ignore_patterns": ["*/*"]}
    original = Path(snapshot_download(model, **patterns))
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(tmp_path)
    config = json.loads((original / "config.json").read_text())

    def errors():
        found, wanted = (
            TokenizerFiles({path.name: path for path in folder.iterdir()}, config)
            for folder in (tmp_path, original)
        )
        return [str(finding) for finding in compare_tokenizers(found, wanted) if finding.severity == "error"]

    assert not errors()
    edits.Edit("tokenizer.json", ("pre_tokenizer",), {"type": "Digits", "individual_digits": True}).apply(
        tmp_path
    )
    assert errors()
