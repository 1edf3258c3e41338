"""Writing GGUF, held against the `gguf` package and against files of llama.cpp's own converter."""

import json
from dataclasses import fields

import gguf
import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import weighbridge
from scripts.tiny_models import logits, save_tiny_model
from tests.support.fixtures import fixture, writable_copy
from tests.support.gguf_files import save_gguf
from tests.support.gguf_tokenizers import save_tokenizer
from tests.support.models import edit_config
from tests.support.weights import random_weight
from weighbridge.converters.writing import shards
from weighbridge.families.gguf import gguf_entries
from weighbridge.formats.gguf import rope
from weighbridge.formats.gguf.config import config_of, model_content, stated_effect, stored_effect
from weighbridge.formats.gguf.encoding import Encoded, block_type
from weighbridge.formats.gguf.keys import Keys
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.scheme import FP4, WHOLE, Scheme, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import affine_weight
from weighbridge.storage.containers.gguf import GgufFile, read_gguf
from weighbridge.verifiers.configs.settings import is_incidental

LLAMA = "gguf-mlx/sources/llama"
# What llama.cpp cannot compute otherwise.
SETTINGS = {
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "qwen3_moe": {"norm_topk_prob": True, "num_experts": 4},
}


def stored(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_in(path):
    return {tensor.tensor_type.name for tensor in stored(path).values()}


@pytest.mark.parametrize(
    ("scheme", "wanted"),
    [
        (Scheme(integer(4), 1, 64, "F16"), "Q4_0"),
        (Scheme(integer(4), 1, 128, "F16"), "Q4_0"),
        (Scheme(integer(2), 1, WHOLE, "F16"), "Q4_0"),
        (Scheme(integer(3), 1, 32, "F16", "int"), "Q4_0"),
        (Scheme(integer(4), 1, 64, "F16", "int"), "Q5_0"),
        (Scheme(integer(4), 1, 128, "F16", "int"), "Q5_0"),
        (Scheme(integer(5), 1, 32, "F16"), "Q5_0"),
        (Scheme(integer(7), 1, 64, "F16", "int"), "Q8_0"),
        (Scheme(integer(8), 1, WHOLE, "F16"), "Q8_0"),
        (Scheme(FP4, 1, 32, "F8_E8M0"), "MXFP4"),
        (Scheme(FP4, 1, 16, "F8_E4M3"), "NVFP4"),
    ],
    ids=str,
)
def test_the_library_decodes_our_blocks_to_the_same_weights(scheme, wanted):
    weight = random_weight(scheme, (40, 192))
    assert block_type(scheme) == wanted
    found = gguf.dequantize(Encoded(weight, wanted).read(), gguf.GGMLQuantizationType[wanted])
    np.testing.assert_array_equal(found, decode_reference(weight))


@pytest.mark.parametrize(("bits", "wanted"), [(3, "Q4_1"), (4, "Q4_1"), (5, "Q5_1")])
def test_the_library_decodes_our_centers(bits, wanted):
    weight = random_weight(Scheme(integer(bits), 1, 64, "F16"), (40, 192))
    weight = affine_weight("w", weight.codes, 64, weight.scales, InMemory("F16", -3 * weight.scales.read()))
    found = gguf.dequantize(
        Encoded(weight, block_type(weight.scheme)).read(), gguf.GGMLQuantizationType[wanted]
    )
    np.testing.assert_array_equal(found, decode_reference(weight).astype(np.float32))


@pytest.mark.parametrize(
    ("original", "theirs"),
    [(LLAMA, "llama-q4_0.gguf"), ("gguf-mlx/sources/mixtral", "mixtral-mxfp4.gguf")],
)
def test_keys_names_and_row_order_are_the_converters(original, theirs, tmp_path):
    theirs, ours = fixture(f"gguf-mlx/{theirs}"), tmp_path / "m.gguf"
    assert weighbridge.convert(fixture(original), ours).fidelity == "exact"
    found, wanted = (
        {
            key: (f.contents(), f.types)
            for key, f in gguf.GGUFReader(path).fields.items()
            if key[:6] == "llama."
        }
        for path in (ours, theirs)
    )
    assert found == wanted
    assert stored(ours).keys() == stored(theirs).keys()
    for name, tensor in stored(theirs).items():
        found, wanted = (gguf.dequantize(t.data, t.tensor_type) for t in (stored(ours)[name], tensor))
        bound = 1e-6 if tensor.tensor_type.name == "F32" else 0.15
        assert np.linalg.norm(found - wanted) <= bound * np.linalg.norm(wanted), name


@pytest.mark.parametrize(
    ("source", "theirs"),
    [
        ("gguf-mlx/llama-q4_0.gguf", "llama-q4_0.gguf"),
        ("gguf-mlx/mixtral-mxfp4.gguf", "mixtral-mxfp4.gguf"),
        ("compressed-tensors/nvfp4-w4a4", "llama-nvfp4.gguf"),
    ],
)
def test_kept_codes_give_the_bytes_of_llama_cpps_tools(source, theirs, tmp_path):
    assert weighbridge.convert(fixture(source), tmp_path / "m.gguf").passed
    ours = stored(tmp_path / "m.gguf")
    for name, tensor in stored(fixture(f"gguf-mlx/{theirs}")).items():
        if name.startswith("blk."):
            assert ours[name].data.tobytes() == tensor.data.tobytes(), name


@pytest.mark.parametrize(
    ("source", "scheme", "wanted"),
    [
        ("compressed-tensors/w4a16-g128-sharded", None, "Q4_0"),
        ("compressed-tensors/w4a16-asym-g32", None, "Q5_0"),
        ("compressed-tensors/w4a16-asym-g32", "q4_1", "Q4_1"),
        ("gptq-awq/awq-gemm-w4-g128", None, "Q5_0"),
    ],
)
def test_w4_keeps_its_codes(source, scheme, wanted, tmp_path):
    report = weighbridge.convert(fixture(source), tmp_path / "m.gguf", scheme=scheme)
    assert report.passed and report.fidelity == ("rounded" if scheme else "exact"), report.findings
    assert wanted in types_in(tmp_path / "m.gguf")


@pytest.mark.parametrize("scheme", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "nvfp4"])
def test_each_scheme_gives_its_type(scheme, tmp_path):
    report = weighbridge.convert(fixture(LLAMA), tmp_path / "m.gguf", scheme=scheme)
    assert report.passed, report.findings
    assert types_in(tmp_path / "m.gguf") == {"F32", "BF16", scheme.upper()}


@pytest.mark.parametrize(("scheme", "wanted"), [("w4a16-g64-asym", "Q5_0"), ("w3a16-g64", "Q4_0")])
def test_codes_in_a_wider_type_verify_against_the_dense_original(scheme, wanted, tmp_path):
    assert weighbridge.convert(fixture(LLAMA), tmp_path / "m.gguf", scheme=scheme).passed
    report = weighbridge.verify(tmp_path / "m.gguf", fixture(LLAMA), checks="weights")
    assert report.passed and wanted in types_in(tmp_path / "m.gguf"), report.findings


def test_calibration_chooses_other_codes(tmp_path):
    (tmp_path / "text.txt").write_text("the rain in the east and the sea " * 40)
    options = {"calibration": tmp_path / "text.txt", "calibration_tokens": 256}
    for name, own in (("plain.gguf", {}), ("fitted.gguf", options)):
        assert weighbridge.convert(fixture(LLAMA), tmp_path / name, scheme="q4_0", **own).passed
    plain, fitted = (stored(tmp_path / name)["blk.0.attn_q.weight"] for name in ("plain.gguf", "fitted.gguf"))
    assert fitted.tensor_type.name == "Q4_0" and (plain.data != fitted.data).any()


@pytest.mark.parametrize("model_type", gguf_entries())
def test_each_family_arrives_and_reads_back_from_its_keys_alone(model_type, tmp_path):
    folder = save_tiny_model(model_type, tmp_path / "hf", num_hidden_layers=2, **_settings(model_type))
    save_tokenizer(folder, "qwen2")
    assert weighbridge.convert(folder, tmp_path / "dense.gguf").fidelity == "exact"
    assert weighbridge.convert(tmp_path / "dense.gguf", tmp_path / "back", "dense").passed
    wanted, found = (
        logits(transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32"))
        for path in (folder, tmp_path / "back")
    )
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    if model_type != "mistral":  # it comes back as a Llama
        report = weighbridge.verify(tmp_path / "back", folder, checks="weights")
        assert report.passed, report.findings
    report = weighbridge.convert(folder, tmp_path / "q.gguf", scheme="q8_0")
    assert report.passed, report.findings
    assert all(t.tensor_type.name == "Q8_0" for n, t in stored(tmp_path / "q.gguf").items() if "exps.w" in n)


def _settings(model_type):
    slides = gguf_entries()[model_type].window_period
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8} if slides else {}
    kinds = {"layer_types": ["full_attention"] * 2} if model_type in ("qwen2", "qwen3", "qwen2_moe") else {}
    return SETTINGS.get(model_type, {}) | windows | kinds


@pytest.mark.parametrize("model_type", gguf_entries())
def test_an_entry_accounts_for_every_setting_and_default_of_transformers(model_type):
    """A setting that an entry overlooked would be lost without a word."""
    config, entry = transformers.AutoConfig.for_model(model_type), gguf_entries()[model_type]
    effect = stated_effect(config.to_dict())
    elsewhere = {"architectures", "original_max_position_embeddings", "num_local_experts", *rope.CONFIG_KEYS}
    if not entry.window_period:
        elsewhere |= {"sliding_window", "use_sliding_window", "layer_types", "max_window_layers"}
    # transformers stores these, and does not apply them.
    elsewhere.add({"gemma3_text": "attn_logit_softcapping", "gpt_oss": "hidden_act"}.get(model_type))
    names = {field.name for field in fields(config)} - {
        field.name for field in fields(transformers.PreTrainedConfig)
    }
    assert {
        name for name in names - elsewhere - effect.settings.keys() if not is_incidental(name, model_type)
    } == set()
    bare = {key: value for key, value in config.to_dict().items() if key not in entry.fixed | entry.defaults}
    assert stated_effect(bare) == effect


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, "beta_fast"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"model_type": "olmo2"}, "olmo2"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(settings, named, tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(folder, **settings)
    with pytest.raises(weighbridge.RefusedError, match=named):
        weighbridge.convert(folder, tmp_path / "m.gguf", allow_lossy=True)


@pytest.mark.parametrize(
    ("model_type", "section"),
    [
        ("llama", {"rope_type": "linear", "factor": 4.0}),
        ("qwen2", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}),
        ("llama", {"rope_type": "llama3", "factor": 6, "low_freq_factor": 2, "high_freq_factor": 3}),
        ("phi3", {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}),
    ],
)
def test_rope_comes_back_with_the_same_frequencies(model_type, section):
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 256,
    }
    original = (
        {"original_max_position_embeddings": 64} if section["rope_type"] in ("llama3", "longrope") else {}
    )
    sizes |= original if model_type == "phi3" else {}
    config = transformers.AutoConfig.for_model(model_type, rope_parameters=section | original, **sizes)
    effect = stated_effect(config.to_dict())
    metadata, tensors = model_content(effect)
    read = stored_effect(
        GgufFile(metadata, tensors), effect.entry, Keys(metadata, effect.entry.architecture, "")
    )
    again = transformers.AutoConfig.for_model(**config_of(read, metadata, "float32"))
    for length in (32, 200):
        found, wanted = (
            ROPE_INIT_FUNCTIONS[each.rope_parameters["rope_type"]](each, "cpu", seq_len=length)
            for each in (again, config)
        )
        np.testing.assert_allclose([*found[0], found[1]], [*wanted[0], wanted[1]], rtol=1e-5)


def test_a_wrappers_text_decoder_is_written_with_consent_and_verifies(tmp_path):
    folder = save_tiny_model("gemma3", tmp_path / "hf")
    save_tokenizer(folder, "gemma")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | SETTINGS["gemma3_text"])
    with pytest.raises(weighbridge.RefusedError, match="only the text decoder"):
        weighbridge.convert(folder, tmp_path / "m.gguf")
    assert weighbridge.convert(folder, tmp_path / "m.gguf", allow_lossy=True).passed
    report = weighbridge.verify(tmp_path / "m.gguf", folder, checks="weights")
    assert report.passed and "tensor-lost" in {finding.code for finding in report.findings}


def test_nvfp4_is_refused_where_llama_cpp_ignores_its_global_scale(tmp_path):
    with pytest.raises(weighbridge.RefusedError, match="without its global scale"):
        weighbridge.convert(
            fixture("gguf-mlx/sources/gemma3"), tmp_path / "m.gguf", scheme="nvfp4", include="up_proj"
        )


def test_the_audit_names_such_a_scale_in_a_file_from_elsewhere(tmp_path):
    content = read_gguf(min(fixture("gguf-mlx/gemma3-q8_0-split").iterdir()))
    content.metadata = {key: value for key, value in content.metadata.items() if not key.startswith("split.")}
    content.tensors |= {f"blk.0.{kind}.scale": InMemory("F32", [0.5]) for kind in ("attn_q", "ffn_up")}
    report = weighbridge.audit(save_gguf(content, tmp_path / "m.gguf"), runtime="llama.cpp")
    named = [finding for finding in report.findings if (finding.tensor or "").endswith(".scale")]
    assert [(each.tensor, each.severity, each.count) for each in named] == [
        ("blk.0.ffn_up.scale", "error", 1)
    ]


def test_new_codes_use_every_bit_of_their_type(tmp_path):
    path, module = fixture("gguf-mlx/llama-many-types.gguf"), "model.layers.0.self_attn.k_proj"
    assert weighbridge.convert(path, tmp_path / "m.gguf", allow_lossy=True).passed
    wanted, found = (weighbridge.open(each).dequantize(module) for each in (path, tmp_path / "m.gguf"))
    # These were Q2_K. Two bits again would leave a third.
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


def test_a_k_quant_is_left_to_llama_quantize(tmp_path):
    with pytest.raises(weighbridge.WeighbridgeError, match="llama-quantize IN OUT Q4_K_M"):
        weighbridge.convert(fixture(LLAMA), tmp_path / "m.gguf", scheme="Q4_K_M")


def test_an_interrupted_file_is_checked_and_completed(tmp_path, monkeypatch):
    options = {"source": fixture(LLAMA), "max_shard_size": 50_000, "workers": 1}
    monkeypatch.setattr(shards, "PIECE_BYTES", 1)
    weighbridge.convert(destination=tmp_path / "whole.gguf", **options)
    write, calls = shards.write_into, []

    def counted(file, pieces):
        calls.append(file)
        if len(calls) == 15:
            raise KeyboardInterrupt
        write(file, pieces)

    monkeypatch.setattr(shards, "write_into", counted)
    with pytest.raises(KeyboardInterrupt):
        weighbridge.convert(destination=tmp_path / "m.gguf", **options)
    with next(tmp_path.glob(".*/output/*")).open("r+b") as staged:
        staged.seek(stored(tmp_path / "whole.gguf")["token_embd.weight"].data_offset)
        staged.write(b"damage")
    before = len(calls)
    report = weighbridge.convert(destination=tmp_path / "m.gguf", **options)
    assert "resumed" in {finding.code for finding in report.findings}
    assert len(calls) - before < len(stored(tmp_path / "whole.gguf")) - 5
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
