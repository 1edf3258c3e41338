"""The quick part of the sweep in tests/conformance/test_single_edits.py."""

from functools import partial

from tests.support import edits
from tests.support.models import save_model
from tests.support.tokenizers import save_small_tokenizer


def test_the_gate_agrees_with_transformers_on_edits_of_a_config(tmp_path):
    reference = save_model(tmp_path / "reference", "gpt_neox")
    release = edits.resharded(reference)
    results = edits.sweep(release, reference, list(edits.config_edits(release))[::3], edits.observe_model)
    assert edits.disagreements(results) == ([], [])
    assert {changes for changes, _ in results.values()} == {False, True}


def test_the_gate_agrees_with_transformers_on_edits_of_a_tokenizer(tmp_path):
    reference = save_small_tokenizer(save_model(tmp_path / "reference"), "bert")
    release = edits.resharded(reference)
    observe = partial(edits.observe_tokenizer, words=edits.words_of(release))
    results = edits.sweep(release, reference, edits.tokenizer_edits(release), observe)
    assert edits.disagreements(results) == ([], [])
    assert {changes for changes, _ in results.values()} == {False, True}
