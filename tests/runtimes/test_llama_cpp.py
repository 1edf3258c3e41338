"""llama.cpp's rules, and finding its library. `tests/conformance` holds them against the real one."""

import pytest

import weighbridge
from scripts.tiny_models import tiny_model
from tests.support.gguf_files import edited_gguf
from tests.support.gguf_tokenizers import save_tokenizer
from tests.support.llama_cpp_faults import FAULTS, with_fault
from weighbridge.runtimes.engines.interface import EngineError
from weighbridge.runtimes.llama_cpp.engine import find_library


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model("llama", num_hidden_layers=2).save_pretrained(folder)
    save_tokenizer(folder, "llama-bpe")
    return folder


@pytest.fixture(scope="module")
def file(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    report = weighbridge.convert(source, path, runtime="llama.cpp")
    assert report.serve_command == f"llama-server --model {path}"
    return path


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def test_a_sound_file_passes_and_a_folder_does_not(source, file):
    assert weighbridge.audit(file, against=source, runtime="llama.cpp").passed
    assert [each.code for each in errors(weighbridge.audit(source, runtime="llama.cpp"))] == [
        "format-unsupported"
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_what_llama_cpp_refuses_is_an_error(file, tmp_path, fault):
    _, words = FAULTS[fault]
    report = weighbridge.audit(with_fault(file, tmp_path / "wrong.gguf", fault), runtime="llama.cpp")
    assert any(words in finding.message for finding in errors(report)), report.findings


def test_a_missing_splitting_rule_fails_without_a_reference(file, tmp_path):
    wrong = edited_gguf(file, tmp_path / "wrong.gguf", keys={"tokenizer.ggml.pre": None})
    assert [finding.code for finding in errors(weighbridge.audit(wrong))] == ["splitting-rule-missing"]


def test_a_wrong_splitting_rule_fails_against_the_original(source, file, tmp_path):
    wrong = edited_gguf(file, tmp_path / "wrong.gguf", keys={"tokenizer.ggml.pre": "qwen2"})
    (finding,) = errors(weighbridge.verify(wrong, against=source))
    assert "splitting rule" in finding.message


def test_a_rule_that_cannot_be_rebuilt_is_told_when_converting_onward(file, tmp_path):
    other = edited_gguf(file, tmp_path / "other.gguf", keys={"tokenizer.ggml.pre": "deepseek-llm"})
    report = weighbridge.convert(other, tmp_path / "onward", "dense")
    assert "tokenizer-unread" in [finding.code for finding in report.findings]


@pytest.mark.parametrize("library", ["bin/libllama.so", "lib/libllama.so.0", "lib/libllama.dylib"])
def test_the_library_is_found_from_the_programs(tmp_path, library):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/llama-server").touch(0o755)
    with pytest.raises(EngineError, match="no libllama"):
        find_library(tmp_path)
    (tmp_path / library).touch()
    for given in (tmp_path, tmp_path / "bin", tmp_path / "bin/llama-server"):
        assert find_library(given).samefile(tmp_path / library)


def test_an_absent_llama_cpp_fails_the_serve_check(file, tmp_path):
    report = weighbridge.verify(file, checks=["serve"], runtime="llama.cpp", runtime_path=tmp_path)
    assert [finding.code for finding in errors(report)] == ["serve-runtime-absent"]
