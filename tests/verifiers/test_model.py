import pydoc_data.topics

import numpy as np
import pytest
import torch
import transformers

import weighbridge
from tests.support import fixtures
from tests.support.models import dense_twin, save_model, save_tokenizer
from tests.support.planting import edited_tensors
from weighbridge import WeighbridgeError
from weighbridge.formats.registry import read_checkpoint
from weighbridge.ir.tensor import InMemory, mapped
from weighbridge.storage.source import open_source
from weighbridge.verifiers.job import CheckOptions, Job
from weighbridge.verifiers.model import check_model, loader
from weighbridge.verifiers.model.divergence import Divergence
from weighbridge.verifiers.model.text import choose_sample

NORM = "model.norm.weight"


def run(path, reference, change=lambda checkpoint: None, **options):
    source = open_source(path)
    checkpoint = read_checkpoint(source)
    change(checkpoint)
    options = CheckOptions(**{"max_tokens": 200} | options)
    outcome = check_model(Job(source, checkpoint, reference and weighbridge.open(reference), options))
    return outcome.check, {finding.code: finding.severity for finding in outcome.findings}


def direct_figures(reference, model, windows):
    """By transformers and torch alone."""
    with torch.no_grad():
        wanted, found = (
            torch.cat([each(window[None]).logits[0, :-1] for window in windows]).log_softmax(-1)
            for each in (reference, model)
        )
    following = torch.cat([window[1:] for window in windows])
    kl = torch.nn.functional.kl_div(found, wanted, log_target=True, reduction="none").sum(-1)
    losses = [torch.nn.functional.nll_loss(each, following) for each in (found, wanted)]
    return {
        "kl": float(kl.mean()),
        "kl_p90": float(kl.quantile(0.9)),
        "top1_agreement": float((wanted.argmax(-1) == found.argmax(-1)).float().mean()),
        "perplexity_ratio": float((losses[0] - losses[1]).exp()),
    }


def assert_agrees_with_transformers(quantized, original, folder, **options):
    check, codes = run(quantized, original, **options)
    assert (check.status, codes) == ("passed", {})
    assert "transformers agrees" in check.summary
    checkpoint, reference = weighbridge.open(quantized), weighbridge.open(original)
    windows = choose_sample(checkpoint, reference, CheckOptions(**options)).windows
    whole = transformers.AutoModelForCausalLM.from_pretrained(reference.origin.root, dtype=torch.float32)
    wanted = direct_figures(whole, dense_twin(checkpoint, folder), windows)
    assert {name: check.figures[name] for name in wanted} == pytest.approx(wanted, rel=5e-3)
    assert 0 < check.figures["kl_stderr"] < check.figures["kl"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("original"), tokenizer=True)


@pytest.fixture(scope="module")
def quantized(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "w4"
    weighbridge.convert(original, folder, to="compressed-tensors", scheme="w4a16-g32")
    return folder


def test_figures_agree_with_transformers(quantized, original, tmp_path):
    assert_agrees_with_transformers(quantized, original, tmp_path / "twin", max_tokens=300)


@pytest.mark.network
def test_a_real_model_agrees_with_transformers_and_an_exact_conversion_has_no_kl(tmp_path, cli):
    original, text = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "manual.txt"
    text.write_text(pydoc_data.topics.topics["assignment"], "utf-8")
    weighbridge.convert(original, tmp_path / "w4", to="compressed-tensors", scheme="w4a16-g64")
    assert_agrees_with_transformers(tmp_path / "w4", original, tmp_path / "twin", text=text, max_tokens=64)
    weighbridge.convert(tmp_path / "w4", tmp_path / "humming", to="humming")
    assert run(tmp_path / "humming", tmp_path / "w4", max_tokens=64)[0].figures["kl"] < 1e-6
    code, out, _ = cli(
        "generate", tmp_path / "humming", "--prompt", "What is the capital of France?", "--max-new-tokens", 10
    )
    assert code == 0 and "Paris" in out


def test_an_exact_conversion_has_no_kl(quantized, tmp_path):
    weighbridge.convert(quantized, tmp_path / "dense", to="dense", dtype="float32")
    check, _ = run(tmp_path / "dense", quantized)
    assert check.status == "passed" and "tokens of the built-in text" in check.summary
    assert check.figures["kl"] < 1e-6 and check.figures["top1_agreement"] == 1


def test_the_command_reports_the_check(quantized, original, cli):
    code, out, _ = cli("verify", quantized, "--against", original, "--checks", "model", "--max-tokens", 64)
    assert code == 0 and "top-1 agreement" in out


def test_it_is_skipped_without_a_reference(quantized):
    check, _ = run(quantized, None)
    assert check.status == "skipped" and "--against" in check.summary


def test_an_unrelated_model_fails(original, tmp_path):
    check, codes = run(save_model(tmp_path, seed=1), original)
    assert (check.status, codes) == ("failed", {"model-diverges": "error"})


def test_logits_that_are_not_finite_fail(original):
    def spoil(checkpoint):
        checkpoint.tensors[NORM] = InMemory("BF16", np.full(64, np.nan))

    check, codes = run(original, original, spoil)
    assert (check.status, codes, check.figures["kl"]) == ("failed", {"model-not-finite": "error"}, None)


def test_a_missing_tensor_fails(original):
    check, codes = run(original, original, lambda checkpoint: checkpoint.tensors.pop(NORM))
    assert (check.status, codes) == ("failed", {"tensor-missing": "error"})


def test_another_vocabulary_fails(original, tmp_path):
    assert run(save_model(tmp_path, vocab_size=320), original)[1] == {"vocabulary-differs": "error"}


def test_another_tokenizer_fails(original, tmp_path):
    folder = fixtures.writable_copy(original, tmp_path)
    save_tokenizer(folder, shift=1)
    assert run(folder, original)[1] == {"tokenizer-differs": "error"}


def test_without_a_tokenizer_it_says_that_the_tokens_are_random(tmp_path):
    path = fixtures.fixture("compressed-tensors/moe-w4a16")
    check, codes = run(path, path)
    assert (check.status, codes) == ("passed", {"tokenizer-absent": "info"})
    assert "random tokens" in check.summary and "transformers agrees" in check.summary
    (tmp_path / "text").write_text("words " * 50)
    with pytest.raises(WeighbridgeError, match="neither checkpoint has a tokenizer"):
        run(path, path, text=tmp_path / "text")


def test_text_is_read_in_any_encoding_and_must_be_long_enough(original, tmp_path):
    text = tmp_path / "text"
    text.write_bytes("one line\r\n".encode("utf-16"))
    with pytest.raises(WeighbridgeError, match="has 9 tokens"):
        run(original, original, text=text)
    text.write_bytes(("one line\r\n" * 10).encode("utf-16"))
    assert run(original, original, text=text)[0].figures["tokens"] == 90


@pytest.mark.parametrize(("runtime", "severity"), [(None, "warning"), ("transformers", "error")])
def test_the_real_loader_is_caught_ignoring_a_transform(runtime, severity):
    path = fixtures.fixture("compressed-tensors/transform-hadamard-w4a16")
    assert run(path, path, runtime=runtime)[1]["loader-ignores-transform"] == severity


def test_a_real_loader_that_cannot_read_an_old_layout_is_reported():
    path = fixtures.fixture("compressed-tensors/w3a16-padded")
    # Some releases of transformers raise, and others go on with wrong weights.
    assert run(path, path)[1].keys() & {"loader-failed", "loader-disagrees"}


def test_the_real_loader_is_caught_leaving_layers_random(quantized, tmp_path):
    folder = fixtures.writable_copy(quantized, tmp_path)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"quantization_config"', '"compression_config"'))
    check, codes = run(folder, quantized)
    assert check.status == "failed" and codes["loader-keys-missing"] == codes["loader-disagrees"] == "error"


def test_the_real_loader_is_a_witness_against_our_own_reading(original):
    def misread(checkpoint):
        checkpoint.tensors[NORM] = mapped(checkpoint.tensors[NORM], "BF16", lambda values: values * 1.3)

    assert run(original, original, misread)[1] == {"loader-disagrees": "error"}


def test_the_real_loader_may_round_in_16_bits_though_the_model_ignores_its_text(tmp_path):
    folder = save_model(tmp_path / "deaf", tokenizer=True)
    with edited_tensors(folder) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:] = embedding[5] + 1e-3 * embedding
        tensors["lm_head.weight"] *= 4
    check, codes = run(folder, folder)
    assert (check.status, codes) == ("passed", {}) and "transformers agrees" in check.summary
    assert check.figures["loader_kl"] > 10 * check.figures["kl_without_context"]


def test_a_loader_that_was_not_tried_is_named_as_such(quantized, monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "_free_memory", lambda device: 0)
    assert "not tried: it holds the whole model" in run(quantized, quantized)[0].summary
    weighbridge.convert(quantized, tmp_path / "humming", to="humming")
    assert "not tried: transformers has none" in run(tmp_path / "humming", quantized)[0].summary


def test_the_standard_error_matches_the_spread_between_samples():
    generator, samples = torch.Generator().manual_seed(0), []
    for _ in range(40):
        logits, noise = torch.randn(2, 1, 513, 16, generator=generator)
        # Errors come in runs, as they do in text.
        size = torch.rand(1, 33, 1, generator=generator).repeat_interleave(16, 1)[:, :513]
        divergence = Divergence()
        divergence.add(torch.zeros(1, 513, dtype=torch.long), logits, logits + size * noise)
        samples.append(divergence.figures())
    spread = np.std([sample["kl"] for sample in samples])
    assert np.mean([sample["kl_stderr"] for sample in samples]) == pytest.approx(spread, rel=0.3)
