"""Every weight is right, and the model still computes something else."""

import json
import shutil

import pytest
import transformers

import weighbridge
from tests.support.checkpoints import dense_llama
from tests.support.comparing import compare
from tests.support.edits import Edit
from tests.support.fixtures import fixture, writable_copy
from tests.support.models import ARCHITECTURES, edit_config, save_model, save_tokenizer
from tests.support.planting import codes_of, edited_json, edited_tensors, only, remove
from weighbridge.verifiers.configs.loaded import compare_as_loaded

LOST = object()


def changed(reference, **changes):
    folder = shutil.copytree(reference, reference.with_name("changed"))
    with edited_json(folder) as config:
        config.update(changes)
        for key in (key for key, value in changes.items() if value is LOST):
            del config[key]
    return folder


@pytest.mark.parametrize(
    ("architecture", "settings", "key", "value"),
    [
        ("llama", {"rms_norm_eps": 0.01}, "rms_norm_eps", LOST),
        ("llama", {"attention_bias": True}, "attention_bias", False),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings", LOST),
        ("llama", {}, "model_type", "gemma"),
        ("llama", {}, "architectures", ["LlamaForSequenceClassification"]),
        ("mistral", {"sliding_window": 8}, "sliding_window", None),
        ("gemma2", {}, "final_logit_softcapping", None),
        ("gemma2", {}, "final_logit_softcapping", LOST),
        ("qwen2_moe", {}, "num_experts_per_tok", LOST),
        ("gpt_neox", {}, "use_parallel_residual", False),
    ],
)
def test_a_setting_that_was_changed_or_lost_fails(tmp_path, architecture, settings, key, value):
    reference = save_model(tmp_path / "reference", architecture, **settings)
    report = compare(changed(reference, **{key: value}), reference)
    finding = only(report, "config-changed")
    assert not report.passed and key in (finding.tensor, *finding.examples)


def test_a_default_that_only_a_second_load_fills_in_is_no_change():
    minimal = json.dumps({"model_type": "moshi"})
    saved = json.loads(transformers.MoshiConfig().to_json_string())
    assert not compare_as_loaded(json.dumps(saved), minimal).changes
    changes = compare_as_loaded(json.dumps(saved | {"audio_vocab_size": 1024}), minimal).changes
    assert "audio_vocab_size" in {change.key for change in changes if change.moves_logits}


def test_a_cap_that_was_turned_off_fails_in_an_unknown_architecture(tmp_path):
    reference = dense_llama(tmp_path / "reference", layers=1)
    edit_config(reference, model_type="unheard_of", attn_logit_softcapping=50.0)
    assert not compare(changed(reference, attn_logit_softcapping=None), reference).passed


@pytest.mark.parametrize(
    ("architecture", "key", "value", "code"),
    [
        ("llama", "model_type", LOST, "config-rejected"),
        ("llama", "use_cache", "yes", "config-rejected"),
        ("llama", "pad_token_id", 10**6, "config-rejected"),
        ("llama", "is_causal", False, "config-changed"),
        ("opt", "_remove_final_layer_norm", True, "config-changed"),
        ("opt", "max_position_embeddings", 32, "config-changed"),
        ("roberta", "pad_token_id", 5, "config-changed"),
        ("phimoe", "router_jitter_noise", 0.3, "config-changed"),
    ],
)
def test_a_setting_that_looks_incidental_fails_where_it_is_not(tmp_path, architecture, key, value, code):
    reference = save_model(tmp_path / "reference", architecture)
    report = compare(changed(reference, **{key: value}), reference)
    assert not report.passed and only(report, code).tensor == key


@pytest.mark.parametrize("model_type", ["unheard_of", "llama"])
@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({"scale_depth": 1.0}, False),
        ({"scale_depth": LOST}, False),
        ({"router": {"bias": False}}, False),
        ({"scale_emb": 2}, False),
        ({"scale_emb": 1, "window": LOST, "use_cache": False, "made_with": "a tool"}, True),
        ({"auto_map": {"AutoConfig": "org/name--own.Config"}}, True),
        ({"auto_map": {"AutoConfig": "other.Config"}}, False),
    ],
)
def test_a_model_with_its_own_code_keeps_every_setting(tmp_path, model_type, changes, passes):
    reference = dense_llama(tmp_path / "reference", layers=1)
    code = "raise SystemExit\nclass Config:\n  def __init__(self, scale_depth=1, scale_emb=1, window=8): ..."
    (reference / "own.py").write_text(code)
    own = {
        "scale_depth": 1.4,
        "window": 8,
        "router": {"bias": True},
        "auto_map": {"AutoConfig": "own.Config"},
    }
    edit_config(reference, model_type=model_type, **own)
    assert compare(changed(reference, **changes), reference).passed == passes


def test_a_quantization_config_must_keep_its_method(tmp_path):
    reference = fixture("compressed-tensors/w4a16-asym-g32")
    with edited_json(copy := writable_copy(reference, tmp_path)) as config:
        del config["quantization_config"]["quant_method"]
    assert codes_of(weighbridge.audit(copy, against=reference)) == {"config-rejected"}


def test_an_absurd_depth_fails_at_once(tmp_path):
    reference = save_model(tmp_path / "reference", "qwen2")
    assert not compare(changed(reference, num_hidden_layers=1 << 40, layer_types=None), reference).passed


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_settings_that_no_logit_depends_on_pass(tmp_path, architecture):
    reference = save_model(tmp_path / "reference", architecture)
    copy = changed(reference, use_cache=False, pad_token_id=5, initializer_range=0.5, made_with="a tool")
    assert compare(copy, reference).fidelity == "exact"


def test_an_old_config_passes_against_the_one_that_transformers_saves_for_it(tmp_path):
    reference = dense_llama(tmp_path / "reference", layers=1)
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    edit_config(reference, model_type="qwen2", num_key_value_heads=2, rope_theta=1e6, rope_scaling=rope)
    edit_config(reference, sliding_window=131072, use_sliding_window=False)
    copy = changed(reference)
    transformers.AutoConfig.from_pretrained(reference).save_pretrained(copy)
    assert compare(copy, reference).passed and compare(reference, copy).passed


def test_a_tokenizer_may_gain_tokens_but_not_move_them(tmp_path):
    reference = save_model(tmp_path / "reference", tokenizer=True)
    copy = changed(reference)
    with edited_json(copy, "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 259, "content": "<new>"})
    assert weighbridge.verify(copy, reference).passed
    save_tokenizer(copy, shift=1)
    assert codes_of(weighbridge.verify(copy, reference)) == {"tokenizer-differs"}


@pytest.mark.parametrize(
    ("stops", "errors"),
    [
        ([9, 2], set()),
        ([9, 2, 7], {"stop-token-added"}),
        (2, {"stop-token-lost"}),
        (None, {"stop-token-lost"}),
    ],
)
def test_generation_must_stop_where_it_did(tmp_path, stops, errors):
    reference = save_model(tmp_path / "reference")
    copy = changed(reference)
    for folder, tokens in ((reference, [2, 9]), (copy, stops)):
        with edited_json(folder, "generation_config.json") as config:
            config["eos_token_id"] = tokens
    assert codes_of(weighbridge.verify(copy, reference)) == errors


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("token", "severity"), [(1, "warning"), (40, "error")])
def test_an_ordinary_token_must_not_stop_generation(tmp_path, file, token, severity):
    reference = save_model(tmp_path / "reference", eos_token_id=2)
    save_tokenizer(reference)
    copy = changed(reference)
    with edited_json(copy, file) as config:
        config["eos_token_id"] = [2, token]
    report = weighbridge.verify(copy, reference)
    finding = only(report, "stop-token-added")
    assert (finding.file, finding.severity, report.passed) == (file, severity, severity == "warning")


@pytest.mark.parametrize(("stops", "errors"), [([2], set()), ([2, 40], {"stop-token-added"})])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_reference_that_names_no_stop_token_excuses_only_defaults(tmp_path, file, stops, errors):
    reference = save_model(tmp_path / "reference")
    save_tokenizer(reference)
    (reference / "generation_config.json").unlink()
    with edited_json(reference) as config:
        del config["eos_token_id"]
    copy = changed(reference)
    stated = config if file == "config.json" else {}
    (copy / file).write_text(json.dumps(stated | {"eos_token_id": stops}))
    assert codes_of(weighbridge.verify(copy, reference)) == errors


@pytest.mark.parametrize(
    ("settings", "severity"),
    [
        ({"eos_token_id": [2, 259]}, "error"),
        ({"stop_strings": ["\n"]}, "error"),
        ({"stop_strings": "</think>"}, "error"),
        ({"stop_strings": ["<s>"]}, "warning"),
    ],
)
def test_only_special_tokens_may_come_to_stop_generation(tmp_path, settings, severity):
    reference = save_model(tmp_path / "reference", eos_token_id=2)
    save_tokenizer(reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(reference)
    tokenizer.add_tokens(["</think>"])
    assert tokenizer.convert_tokens_to_ids("</think>") == 259
    tokenizer.save_pretrained(reference)
    copy = changed(reference)
    with edited_json(copy, "generation_config.json") as config:
        config |= settings
    assert only(weighbridge.audit(copy, against=reference), "stop-token-added").severity == severity


def test_a_new_stop_token_only_warns_where_the_tokenizer_lists_no_special_ones(tmp_path):
    reference = save_model(tmp_path / "reference", eos_token_id=2)
    (reference / "vocab.json").write_text("{}")
    report = weighbridge.audit(changed(reference, eos_token_id=[2, 40]), against=reference)
    assert only(report, "stop-token-added").severity == "warning"


def test_a_config_may_name_any_of_the_tokens_that_stop_generation(tmp_path):
    reference = save_model(tmp_path / "reference", eos_token_id=[2, 40])
    save_tokenizer(reference)
    report = weighbridge.verify(changed(reference, eos_token_id=40), reference)
    assert report.passed and "stop-token-added" not in codes_of(report, "warning")


@pytest.mark.parametrize(("section", "errors"), [("image_processor", set()), ("other", {"side-file-lost"})])
def test_an_image_processor_may_move_into_the_processors_config(tmp_path, section, errors):
    reference = dense_llama(tmp_path / "reference", layers=1)
    copy = changed(reference)
    (reference / "preprocessor_config.json").write_text('{"size": 224}')
    (copy / "processor_config.json").write_text(f'{{"{section}": {{"size": 224}}}}')
    assert codes_of(weighbridge.audit(copy, against=reference)) == errors


POOLING, IMAGES = "1_Pooling/config.json", "preprocessor_config.json"


@pytest.mark.parametrize(
    ("edit", "errors"),
    [
        (Edit(POOLING, ("pooling_mode_cls_token",), False), {"pipeline-changed"}),
        (Edit(POOLING), {"side-file-lost"}),
        (Edit("modules.json"), {"side-file-lost"}),
        (Edit("modules.json", (), '[{"path": ""}]'), {"pipeline-changed"}),
        (Edit("modules.json", (), "["), {"pipeline-changed"}),
        (Edit(IMAGES, ("image_mean",), [128]), {"pipeline-changed"}),
        (Edit("processor_config.json", ("image_processor",), {"size": 32}), {"pipeline-changed"}),
        (Edit("generation_config.json", ("decoder_start_token_id",), 5), {"pipeline-changed"}),
        (Edit(IMAGES, ("size",), {"height": 224, "width": 224}), set()),
        (Edit(IMAGES, ("image_processor_type",), "CLIPImageProcessorFast"), set()),
        (Edit(POOLING, ("include_prompt",), True), set()),
    ],
    ids=str,
)
def test_what_prepares_inputs_and_pools_outputs_must_stay(tmp_path, edit, errors):
    reference = dense_llama(tmp_path / "reference", layers=1)
    for name, text in {
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
        POOLING: '{"pooling_mode_cls_token": true}',
        IMAGES: '{"size": 224, "image_mean": [0.5], "image_processor_type": "CLIPImageProcessor"}',
        "generation_config.json": '{"decoder_start_token_id": 0}',
    }.items():
        Edit(name, (), text).apply(reference)
    edit.apply(copy := changed(reference))
    assert codes_of(weighbridge.audit(copy, against=reference)) == errors


def test_swapped_labels_are_named(tmp_path):
    reference = dense_llama(tmp_path / "reference", layers=1)
    edit_config(reference, id2label={"0": "no", "1": "yes"})
    report = weighbridge.audit(changed(reference, id2label={"0": "yes", "1": "no"}), against=reference)
    assert report.passed and codes_of(report, "warning") == {"pipeline-changed"}


@pytest.mark.parametrize("name", ["old.safetensors", "adapter_config.json"])
def test_a_file_that_a_loader_takes_instead_fails_unless_the_reference_has_it(tmp_path, name):
    reference = dense_llama(tmp_path / "reference", layers=1)
    copy = changed(reference)
    shutil.copy(copy / ("config.json" if name.endswith(".json") else "model.safetensors"), copy / name)
    assert codes_of(weighbridge.audit(copy, against=reference)) == {"weights-shadowed"}
    shutil.copy(copy / name, reference / name)
    assert weighbridge.audit(copy, against=reference).passed


def test_biases_are_held_against_the_config(tmp_path):
    folder = dense_llama(tmp_path / "dense", layers=1, bias=True)
    unknown = changed(folder, attention_bias=False)
    assert codes_of(weighbridge.audit(unknown, runtime="vllm")) == {"bias-ignored-by-loader"}
    with edited_tensors(folder) as tensors:
        remove(tensors, "model.layers.0.self_attn.k_proj.bias")
    assert codes_of(weighbridge.audit(folder), "warning") == {"bias-missing"}


@pytest.mark.parametrize(
    ("name", "runtime", "unaffected"),
    [
        ("old.safetensors", "vllm", "transformers"),
        ("consolidated.safetensors", "vllm", "transformers"),
        ("adapter_config.json", "transformers", "vllm"),
    ],
)
def test_a_file_that_a_loader_takes_instead_is_named(tmp_path, name, runtime, unaffected):
    folder = dense_llama(tmp_path / "dense", layers=1)
    shutil.copy(folder / ("config.json" if name.endswith(".json") else "model.safetensors"), folder / name)
    assert codes_of(weighbridge.audit(folder, runtime=runtime)) == {"weights-shadowed"}
    assert weighbridge.audit(folder, runtime=unaffected).passed
    edit_config(folder, transformers_weights="other.safetensors")
    assert not weighbridge.audit(folder, runtime="transformers").passed
