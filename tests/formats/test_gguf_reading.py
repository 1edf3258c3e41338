"""Reading what llama.cpp's own tools wrote, and naming what is wrong with it."""

import json
import os

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import weighbridge
from tests.support.fixtures import find, fixture, writable_copy
from tests.support.gguf_files import edited_gguf
from tests.support.models import edit_config
from tests.support.planting import edited_tensors
from tests.support.range_hub import COMMIT, REPOSITORY, serving
from tests.support.vendor import fully_loaded
from weighbridge.formats.gguf.decoding import read_weight
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded
from weighbridge.storage.containers.gguf import TENSOR_TYPES, read_gguf

LLAMA, SPLIT = "gguf-mlx/llama-q4_0.gguf", "gguf-mlx/gemma3-q8_0-split"
ORIGINALS = {
    LLAMA: "gguf-mlx/sources/llama",
    SPLIT: "gguf-mlx/sources/gemma3",
    "gguf-mlx/mixtral-mxfp4.gguf": "gguf-mlx/sources/mixtral",
    "gguf-mlx/llama-nvfp4.gguf": "compressed-tensors/nvfp4-w4a4",
}
MODELS = [*find("gguf-mlx/*.gguf"), *find(SPLIT)]


def errors(report):
    return {finding.code: finding for finding in report.findings if finding.severity == "error"}


def verified(path, name=LLAMA):
    return weighbridge.verify(path, fixture(ORIGINALS[name]), checks="audit,weights")


def test_the_table_of_types_is_the_librarys():
    for name, kind in TENSOR_TYPES.items():
        theirs = gguf.GGMLQuantizationType[name]
        assert tuple(kind) == (theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("name", [name for name, kind in TENSOR_TYPES.items() if kind.block_weights > 1])
def test_random_blocks_decode_as_in_the_library(name):
    kind = TENSOR_TYPES[name]
    blocks = np.random.default_rng(kind.id).integers(0, 256, (24, 2 * kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        if name == "Q1_0":  # the package has no decoder for it
            runs = blocks.reshape(-1, 18)
            signs = np.unpackbits(runs[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
            wanted = (runs[:, :2].view(np.float16) * signs).reshape(24, -1)
        else:
            blocks = np.minimum(blocks, 250) if name == "MXFP4" else blocks
            blocks = np.where(blocks == 255, 0, blocks).astype(np.uint8) if name == "NVFP4" else blocks
            wanted = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        weight = read_weight("w", InMemory("U8", blocks), name)
        is_finite = np.isfinite(wanted)
        assert is_finite.mean() > 0.7
        for found in (decode_reference(weight).astype(np.float32), Decoded(weight).read()):
            np.testing.assert_array_equal(found[is_finite], wanted[is_finite])


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_fixtures_decode_to_their_expected_values(path):
    stem, model = path.name.removesuffix(".gguf"), weighbridge.open(path)
    for name, wanted in load_file(fixture(f"gguf-mlx/{stem}.expected.safetensors")).items():
        found = model.dequantize(name.removesuffix(".weight"))
        np.testing.assert_allclose(found, wanted, rtol=2e-7 if "nvfp4" in stem else 6e-8, atol=0)


@pytest.mark.parametrize("name", ORIGINALS)
def test_fixtures_verify_against_their_originals(name):
    report = weighbridge.verify(fixture(name), fixture(ORIGINALS[name]))
    assert report.passed, report.findings


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_fixtures_pass_the_audit_and_convert_onward(path, tmp_path):
    assert weighbridge.audit(path).passed
    for target in ("dense", "compressed-tensors"):
        report = weighbridge.convert(path, tmp_path / target, target, allow_lossy=True)
        assert report.passed, report.findings
        assert (tmp_path / target / "tokenizer.json").is_file()


@pytest.mark.parametrize("path", [each for each in MODELS if "nvfp4" not in each.name], ids=lambda p: p.name)
def test_the_packed_model_gives_the_logits_of_transformers_on_the_decoded_one(path, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    weighbridge.convert(path, tmp_path / "dense", "dense", dtype="float32")
    tokens = torch.arange(40)[None]
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float32)(tokens).logits
    found = weighbridge.load_model(path, dtype="float32", device="cpu")(tokens).logits
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", [LLAMA, SPLIT, "gguf-mlx/mixtral-mxfp4.gguf"])
def test_the_config_from_the_keys_alone_is_the_originals(name):
    original = json.loads((fixture(ORIGINALS[name]) / "config.json").read_text())
    config = weighbridge.open(fixture(name)).config
    assert {key: original[key] for key in config if key != "dtype"} | {"dtype": config["dtype"]} == config


def test_a_missing_permutation_is_named(tmp_path):
    def undo(rows):
        return rows.reshape(-1, 16, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", {"blk.1.attn_k.weight": undo})
    finding = errors(verified(path))["rotary-rows-misordered"]
    assert finding.tensor == "model.layers.1.self_attn.k_proj" and "left out" in finding.message


@pytest.mark.parametrize("shift", [1, -1])
def test_a_norm_shifted_twice_or_never_is_named(shift, tmp_path):
    folder = writable_copy(SPLIT, tmp_path)
    first = min(folder.iterdir())
    edited_gguf(first, first, {"blk.0.ffn_norm.weight": lambda values: values + shift})
    finding = errors(verified(folder, SPLIT))["norm-shifted"]
    assert finding.tensor == "model.layers.0.pre_feedforward_layernorm.weight"
    assert ("plus 1" in finding.found) == (shift == 1)


@pytest.mark.parametrize("change", [None, np.ones_like, lambda divisors: divisors * 1.01])
def test_lost_or_wrong_rope_scaling_is_named_even_with_the_original_as_base(change, tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", {"rope_freqs.weight": change})
    original = fixture(ORIGINALS[LLAMA])
    report = weighbridge.verify(path, original, base=original, checks="audit,weights")
    assert any(finding.tensor.startswith("rope_scaling") for finding in errors(report).values())


def test_a_zeroed_tensor_is_named(tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", {"blk.0.ffn_up.weight": np.zeros_like})
    (warning,) = (finding for finding in weighbridge.audit(path).findings if finding.code == "scale-zero")
    assert "model.layers.0.mlp.up_proj" in warning.tensor
    (error,) = errors(verified(path)).values()
    assert error.tensor == "model.layers.0.mlp.up_proj" and "only zeros" in error.found


@pytest.mark.parametrize(
    ("key", "value", "setting"),
    [
        ("rope.freq_base", 10000.0, "rope_theta"),
        ("rope.freq_base", None, "rope_theta"),
        ("attention.layer_norm_rms_epsilon", 1e-5, "rms_norm_eps"),
    ],
)
def test_a_changed_key_is_named(key, value, setting, tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", keys={f"llama.{key}": value})
    assert setting in {finding.tensor for finding in verified(path).findings if finding.severity == "error"}


def test_a_lost_tensor_fails_the_audit(tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", {"blk.1.ffn_norm.weight": None})
    assert not weighbridge.audit(path).passed


def test_an_architecture_without_an_entry_is_refused_by_name(tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", keys={"general.architecture": "olmo2"})
    with pytest.raises(weighbridge.UnsupportedError, match="'olmo2'"):
        weighbridge.audit(path)


def test_a_key_that_is_not_understood_makes_a_conversion_lossy(tmp_path):
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", keys={"llama.attention.scale": 0.5})
    with pytest.raises(weighbridge.RefusedError, match=r"llama\.attention\.scale"):
        weighbridge.convert(path, tmp_path / "out", "dense")


def test_any_split_opens_the_model_and_all_are_hashed_and_needed(tmp_path):
    folder = writable_copy(SPLIT, tmp_path)
    splits = sorted(folder.iterdir())
    report = weighbridge.audit(splits[3], report=tmp_path / "report.json")
    assert report.passed and list(report.checkpoint.files) == [split.name for split in splits]
    splits[2].unlink()
    assert errors(weighbridge.audit(folder))["shard-missing"].file == splits[2].name


def test_a_folder_of_several_models_asks_for_one(tmp_path):
    for name in ("a-Q4_0.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).write_bytes(fixture(LLAMA).read_bytes())
    assert weighbridge.open(tmp_path).origin.root.name == "a-Q4_0.gguf"
    (tmp_path / "a-Q8_0.gguf").write_bytes(b"")
    with pytest.raises(weighbridge.WeighbridgeError, match=r"a-Q4_0\.gguf, a-Q8_0\.gguf"):
        weighbridge.open(tmp_path)


def test_a_base_supplies_the_configs_spelling_and_the_tokenizer():
    original = fixture(ORIGINALS[LLAMA])
    model = weighbridge.open(fixture(LLAMA), base=original)
    assert model.config == json.loads((original / "config.json").read_text())
    assert model.side_files["tokenizer.model"].parent == original


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.add_bos_token"])
def test_a_tokenizer_setting_of_another_type_is_named(tmp_path, key):
    report = weighbridge.audit(edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", keys={key: np.arange(2)}))
    assert not report.passed and ("tokenizer-invalid", key) in {(f.code, f.tensor) for f in report.findings}


def test_a_damaged_header_gives_a_finding_or_a_refusal_and_nothing_else(tmp_path):
    data, path = fixture(LLAMA).read_bytes(), tmp_path / "m.gguf"
    end = min(tensor.offset for tensor in read_gguf(fixture(LLAMA)).tensors.values())
    tokens, after = data.index(b"tokenizer.ggml.tokens") + 60, data.index(b"tokenizer.ggml.bos_token_id")
    places, rng, failed = [*range(tokens), *range(after, end)], np.random.default_rng(0), 0
    for _ in range(60 * int(os.environ.get("WEIGHBRIDGE_FUZZ", 1))):
        edited, at = bytearray(data), rng.choice(places)
        edited[at] = rng.choice([0, 1, 2, 9, 0x7F, 0xFF, rng.integers(256)])
        path.write_bytes(edited[: rng.integers(len(data))] if rng.random() < 0.1 else edited)
        try:
            failed += not weighbridge.audit(path).passed
        except weighbridge.WeighbridgeError as error:
            assert "m.gguf" in str(error)
    assert failed > 10


def test_one_file_of_a_hub_repository_is_audited_by_its_header_and_downloaded_alone(tmp_path, monkeypatch):
    from huggingface_hub import constants

    (folder := tmp_path / "repository").mkdir()
    edited_gguf(fixture(LLAMA), folder / "m-Q4_0.gguf")
    (folder / "m-Q8_0.gguf").write_bytes(b"another")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("weighbridge.storage.containers.gguf._FIRST_READ", 1000)
    with serving(folder, monkeypatch) as hub:
        with pytest.raises(weighbridge.WeighbridgeError, match=f"as in {REPOSITORY}/m-Q4_0.gguf@main"):
            weighbridge.open(f"{REPOSITORY}@main")
        assert weighbridge.audit(f"{REPOSITORY}/m-Q4_0.gguf", headers_only=True).passed
        assert sum(hub.sent) < 30_000
        report = verified(f"{REPOSITORY}/m-Q4_0.gguf@main")
    assert report.passed and report.checkpoint.hub_commit == COMMIT
    assert hub.asked_for == {"m-Q4_0.gguf"}


def test_a_tied_embedding_goes_onward_dense_so_that_transformers_loads_it(tmp_path):
    report = weighbridge.convert(fixture(SPLIT), tmp_path / "out", "compressed-tensors")
    assert report.passed and report.fidelity != "lossy"
    assert "model.embed_tokens.weight" in weighbridge.open(tmp_path / "out").tensors
    fully_loaded(tmp_path / "out")


def test_a_file_that_lost_its_tokenizer_fails(tmp_path):
    keys = dict.fromkeys(key for key in read_gguf(fixture(LLAMA)).metadata if key.startswith("tokenizer."))
    path = edited_gguf(fixture(LLAMA), tmp_path / "m.gguf", keys=keys | {"tokenizer.ggml.model": "none"})
    assert "side-file-lost" in errors(verified(path))


@pytest.mark.parametrize(("padding", "passes"), [(64, True), (65, False)])
def test_an_embedding_may_be_cut_to_the_vocabulary_as_for_gemma_3(padding, passes, tmp_path):
    original = writable_copy(ORIGINALS[SPLIT], tmp_path)
    edit_config(original, vocab_size=320 + padding)
    with edited_tensors(original) as tensors:
        rows = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = np.concatenate([rows, rows[:padding]])
    report = weighbridge.verify(fixture(SPLIT), original, checks="audit,weights")
    assert report.passed == passes, report.findings
    assert not passes or "model.embed_tokens.weight[320:]" in {each.tensor for each in report.findings}


def test_one_flipped_bit_in_any_tensor_fails_against_the_file_as_it_was(tmp_path):
    data, path, rng = fixture(LLAMA).read_bytes(), tmp_path / "m.gguf", np.random.default_rng(0)
    reference = weighbridge.open(fixture(LLAMA))
    for name, tensor in read_gguf(fixture(LLAMA)).tensors.items():
        edited = bytearray(data)
        # The lowest bits of a RoPE divisor are within the rounding of its arithmetic.
        edited[tensor.offset + (2 if "rope" in name else rng.integers(tensor.nbytes))] ^= 1 << rng.integers(8)
        path.write_bytes(edited)
        assert not weighbridge.verify(path, reference, checks="weights").passed, name
