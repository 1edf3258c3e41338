import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.support.gguf_tokenizers import BYTE_LEVEL, SENTENCEPIECE, save_tokenizer
from tests.support.tokenizers import TEMPLATE, save_small_tokenizer
from weighbridge.formats.gguf.tokenizer import tokenizer_files, tokenizer_metadata
from weighbridge.ir.findings import CheckpointError, UnsupportedError, WeighbridgeError
from weighbridge.verifiers.model.text import BUILT_IN_TEXT
from weighbridge.verifiers.tokenizers import TokenizerFiles, compare_tokenizers
from weighbridge.verifiers.tokenizers.probes import VARIED

ROWS = 512
KEY = "tokenizer.ggml."


def files_of(folder):
    return {path.name: path for path in Path(folder).iterdir()}


def rebuilt(metadata):
    return {name: make() for name, make in tokenizer_files(metadata).items()}


def faults(metadata, folder, severity="error"):
    sides = (TokenizerFiles(files, {}) for files in (rebuilt(metadata), files_of(folder)))
    return [finding for finding in compare_tokenizers(*sides) if finding.severity == severity]


def written(folder, kind):
    save_tokenizer(folder, kind)
    return tokenizer_metadata(files_of(folder), {}, ROWS)


@pytest.mark.parametrize("kind", BYTE_LEVEL + SENTENCEPIECE)
def test_a_tokenizer_comes_back_with_the_same_ids_and_text(tmp_path, kind):
    original = save_tokenizer(tmp_path / "source", kind)
    metadata = tokenizer_metadata(files_of(tmp_path / "source"), {}, ROWS)
    assert metadata[KEY + "pre"] == (kind if kind in BYTE_LEVEL else "default")
    assert len(metadata[KEY + "tokens"]) == ROWS
    for name, data in rebuilt(metadata).items():
        (tmp_path / name).write_bytes(data)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [*VARIED, "a</s> b<|end|>\n<think>c"]
    # These are the differences that the comparison tells.
    unheld = {"qwen2": [VARIED[9]], "mistral": [VARIED[3], texts[-1]]}.get(kind, [])
    for text in texts:
        ids = original(text)["input_ids"]
        assert (loaded(text)["input_ids"] == ids) == (text not in unheld), text
        assert loaded.decode(ids) == original.decode(ids)
    assert loaded.chat_template == TEMPLATE
    assert not faults(metadata, tmp_path / "source") + faults(metadata, tmp_path / "source", "warning")
    assert bool(faults(metadata, tmp_path / "source", "info")) == bool(unheld)


@pytest.mark.parametrize("wrong", [*BYTE_LEVEL[1:], "default", None, "deepseek-llm"])
def test_a_wrong_splitting_rule_is_named(tmp_path, wrong):
    metadata = written(tmp_path, "llama-bpe") | {KEY + "pre": wrong}
    (finding,) = faults({key: value for key, value in metadata.items() if value is not None}, tmp_path)
    assert "splitting rule" in finding.message
    assert finding.found.startswith(wrong or "default")


@pytest.mark.parametrize(
    ("kind", "key", "change"),
    [
        ("qwen2", "tokens", lambda tokens: [tokens[1], tokens[0], *tokens[2:]]),
        ("qwen2", "merges", lambda merges: merges[1:]),
        ("qwen2", "token_type", lambda types: np.where(types == 4, 1, types)),
        ("qwen2", "eos_token_id", lambda number: 5),
        ("llama2", "bos_token_id", lambda number: 2),
        ("llama2", "add_bos_token", lambda flag: not flag),
        ("llama2", "scores", lambda scores: -scores),
        ("gemma", "add_space_prefix", lambda flag: not flag),
    ],
)
def test_a_changed_key_is_named(tmp_path, kind, key, change):
    metadata = written(tmp_path, kind)
    metadata[KEY + key] = change(metadata[KEY + key])
    assert faults(metadata, tmp_path)[0].tensor == KEY + key


def test_an_unknown_splitting_rule_needs_the_override(tmp_path):
    save_tokenizer(tmp_path, "qwen2")
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace("'ll|", ""), "utf-8")
    with pytest.raises(UnsupportedError, match="--splitting-rule"):
        tokenizer_metadata(files_of(tmp_path), {}, ROWS)
    assert tokenizer_metadata(files_of(tmp_path), {}, ROWS, "qwen2")[KEY + "pre"] == "qwen2"
    with pytest.raises(WeighbridgeError, match="qwen7"):
        tokenizer_metadata(files_of(tmp_path), {}, ROWS, "qwen7")


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_other_kinds_are_refused_unless_left_out(tmp_path, kind):
    files = files_of(save_small_tokenizer(tmp_path, kind))
    with pytest.raises(UnsupportedError, match="not BPE"):
        tokenizer_metadata(files, {}, ROWS)
    assert tokenizer_metadata(files, {}, ROWS, "none") == {KEY + "model": "none"}


def test_runs_of_spaces_that_are_listed_as_special_stay_text(tmp_path):
    plain, run = written(tmp_path, "gemma"), "\u2581" * 2
    settings = json.loads((tmp_path / "tokenizer_config.json").read_bytes()) | {"extra_special_tokens": [run]}
    files = files_of(tmp_path) | {"tokenizer_config.json": json.dumps(settings).encode()}
    assert tokenizer_metadata(files, {}, ROWS)[KEY + "token_type"][plain[KEY + "tokens"].index(run)] == 1


def test_gemma_s_runs_of_spaces_may_be_added_tokens_as_llama_cpp_s_converter_has_them(tmp_path):
    metadata = written(tmp_path, "gemma")
    for count in (2, 3):
        number = metadata[KEY + "tokens"].index("\u2581" * count)
        metadata[KEY + "tokens"][number], metadata[KEY + "token_type"][number] = " " * count, 4
    assert not faults(metadata, tmp_path)
    assert (
        "\u2581" * 3
        in Tokenizer.from_str(rebuilt(metadata)["tokenizer.json"].decode()).encode("a   b").tokens
    )


def test_bad_files_are_named(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    with pytest.raises(CheckpointError, match="no row"):
        tokenizer_metadata(files_of(tmp_path), {}, 300)
    for name, data in (("tokenizer.json", b'{"model": 3}'), ("tokenizer.model", b"\xff\xff")):
        with pytest.raises(CheckpointError, match=name):
            tokenizer_metadata({name: data}, {}, ROWS)


def test_stop_tokens_that_llama_cpp_does_not_know_by_name_get_a_key(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    files = files_of(tmp_path) | {"generation_config.json": b'{"eos_token_id": [7, 9]}'}
    generation = json.loads(rebuilt(tokenizer_metadata(files, {}, ROWS))["generation_config.json"])
    assert {7, 9} < set(generation["eos_token_id"])


def test_a_lone_sentencepiece_model_gives_its_library_s_ids(tmp_path):
    options = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        input=BUILT_IN_TEXT,
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=500,
        minloglevel=2,
        **options,
    )
    metadata = tokenizer_metadata(files_of(tmp_path), {}, ROWS)
    ours = Tokenizer.from_str(rebuilt(metadata)["tokenizer.json"].decode())
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in (*VARIED, BUILT_IN_TEXT.read_text("utf-8")):
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True)
    assert not faults(metadata, tmp_path)


@pytest.mark.network
def test_smollm2_gets_its_rule_and_fails_with_another():
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    metadata = tokenizer_metadata(files_of(folder), {}, 49152)
    assert metadata[KEY + "pre"] == "smollm"
    assert not faults(metadata, folder)
    assert "splitting rule" in faults(metadata | {KEY + "pre": "llama-bpe"}, folder)[0].message
