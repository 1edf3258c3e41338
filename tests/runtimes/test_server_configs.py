"""A model's config as vLLM and SGLang read it: through transformers, and then by their own classes."""

import shutil

import pytest
import transformers

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.conformance.published import as_published
from tests.support.edits import LOST, Edit
from tests.support.planting import codes_of, only

SERVERS = ["vllm", "sglang"]
OWN_CODE = {"AutoConfig": "configuration_x.XConfig"}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")

    def edit(model_type, /, **changes):
        if not (source := root / model_type).exists():
            as_published(save_tiny_model(model_type, source))
            assert weighbridge.audit(source, runtime="vllm").passed
        folder = shutil.copytree(source, tmp_path_factory.mktemp("edited") / model_type)
        for key, value in changes.items():
            Edit("config.json", (key,), value).apply(folder)
        return folder

    return edit


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hidden_act", "sliu", "sliu"),
        ("rope_parameters", {"rope_type": "yran", "rope_theta": 1e4}, "yran"),
        ("rms_norm_eps", "1e-06", "rms_norm_eps"),
        ("use_cache", None, "use_cache"),
        ("dtype", "bf16", "bf16"),
        ("model_type", "lama", "lama"),
        ("model_type", LOST, "model_type"),
    ],
)
def test_what_transformers_rejects_passes_for_no_server(edited, key, value, cause):
    folder = edited("llama", **{key: value})
    with pytest.raises(Exception, match=cause):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    for runtime in SERVERS:
        report = weighbridge.audit(folder, runtime=runtime, headers_only=True)
        finding = only(report, "config-rejected")
        assert not report.passed and finding.file == "config.json" and cause in finding.found


@pytest.mark.parametrize("runtime", SERVERS)
def test_the_summary_says_whether_the_config_was_tried(edited, runtime):
    def audited(**changes):
        report = weighbridge.audit(edited("llama", **changes), runtime=runtime)
        assert report.passed
        return report.check("audit").summary, codes_of(report, "warning")

    summary, warnings = audited()
    assert f"config tried in transformers {transformers.__version__}" in summary and not warnings
    summary, warnings = audited(model_type="newer", architectures=["NewerForCausalLM"])
    assert "written rules only" in summary and warnings == {"loader-untried"}
    summary, warnings = audited(model_type="chatglm")
    assert "written rules only" in summary and not warnings


def test_a_size_that_is_named_after_layers_is_no_count_of_them(edited):
    report = weighbridge.audit(edited("llama", vocab_size_per_layer_input=262_144), runtime="vllm")
    assert report.passed and "config tried" in report.check("audit").summary


@pytest.mark.parametrize(
    ("change", "code"),
    [({"hidden_act": "swiglu"}, "config-rejected"), ({"num_key_value_heads": LOST}, "shape-mismatch")],
)
def test_a_config_that_its_own_code_may_take_is_only_warned_of(edited, change, code):
    folder = edited("llama", auto_map=OWN_CODE, **change)
    assert codes_of(weighbridge.audit(folder, runtime="vllm")) == {code}
    (folder / "configuration_x.py").write_text("raise SystemExit('never run')")
    report = weighbridge.audit(folder, runtime="vllm")
    assert report.passed and code in codes_of(report, "warning")


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("qwen3_next", {"layer_types": ["full_attention"] * 4}),
        ("qwen2_moe", {"mlp_only_layers": [0]}),
        ("qwen2_moe", {"decoder_sparse_step": 2}),
    ],
)
def test_each_layer_is_of_the_kind_that_the_config_says(edited, model_type, change):
    for runtime in SERVERS:
        report = weighbridge.audit(edited(model_type, **change), runtime=runtime)
        assert not report.passed and only(report, "layer-unexpected").tensor == "model.layers.0"


@pytest.mark.parametrize("width", [LOST, 24])
def test_a_tower_has_the_sizes_that_the_config_says(edited, width):
    folder = edited("gemma3")
    Edit("config.json", ("vision_config", "intermediate_size"), width).apply(folder)
    for runtime in SERVERS:
        assert codes_of(weighbridge.audit(folder, runtime=runtime)) == {"shape-mismatch"}


@pytest.mark.parametrize(
    ("model_type", "classes", "refusing"),
    [
        ("mixtral", ["MistralForCausalLM"], SERVERS),
        ("gemma3", ["Gemma3ForCausalLM"], SERVERS),
        ("llama", "LlamaForCausalLM", SERVERS),
        ("llama", LOST, SERVERS),
        ("qwen3", ["Qwen3ForSequenceClassification"], SERVERS),
        ("llama", ["MistralForCausalLM"], []),
        # For these vLLM builds transformers' class of the model type.
        ("qwen3", ["Qwen2ForCausalLM"], ["sglang"]),
        ("llama", ["GemmaForCausalLM"], ["sglang"]),
        ("llama", ["FSDPLlamaForCausalLM"], ["sglang"]),
        ("bloom", ["BloomForCausalLM"], ["sglang"]),
    ],
)
def test_a_server_builds_the_class_that_the_config_names(edited, model_type, classes, refusing):
    folder = edited(model_type, architectures=classes)
    assert [each for each in SERVERS if not weighbridge.audit(folder, runtime=each).passed] == refusing


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "hidden_act", "gelu"),
        ("gemma2", "hidden_act", None),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "moe_layer_freq", 2),
    ],
)
def test_what_sglangs_own_classes_cannot_take_is_named(edited, model_type, key, value):
    report = weighbridge.audit(edited(model_type, **{key: value}), runtime="sglang")
    assert not report.passed and only(report, "loader-limit").tensor == key


def test_only_transformers_own_embedding_minds_a_padding_token_past_the_vocabulary(edited):
    assert weighbridge.audit(edited("qwen3", pad_token_id=10**6), runtime="vllm").passed
    assert codes_of(weighbridge.audit(edited("llama", pad_token_id=10**6), runtime="vllm")) == {
        "config-rejected"
    }


def test_vllm_wants_one_type_of_rope(edited):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    for older, passes in (("linear", True), ("dynamic", False)):
        folder = edited("qwen3", rope_parameters=rope | {"type": older})
        assert weighbridge.audit(folder, runtime="vllm").passed == passes


@pytest.mark.parametrize(
    ("model_type", "key"),
    [
        ("llama", "num_key_value_heads"),
        ("phi3", "num_key_value_heads"),
        ("deepseek_v3", "kv_lora_rank"),
        ("deepseek_v3", "first_k_dense_replace"),
    ],
)
def test_a_lost_size_whose_default_fits_no_tensor_fails(edited, model_type, key):
    for runtime in SERVERS:
        report = weighbridge.audit(edited(model_type, **{key: LOST}), runtime=runtime)
        assert not report.passed and "the config lacks" in report.findings[0].message


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "architectures", LOST),
        ("deepseek_v3", "hidden_act", "gelu"),
        ("qwen3_moe", "hidden_act", "gelu"),
        ("deepseek_v3", "n_group", None),
        ("deepseek_v3", "scoring_func", "sigmiod"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("minimax_m2", "rotary_dim", LOST),
    ],
)
def test_what_only_vllm_cannot_take_is_named(edited, model_type, key, value):
    folder = edited(model_type, **{key: value})
    report = weighbridge.audit(folder, runtime="vllm")
    assert not report.passed and only(report, "loader-limit").tensor == key
    assert weighbridge.audit(folder).passed


@pytest.mark.parametrize(("model_type", "key"), [("gpt_oss", "beta_fast"), ("deepseek_v3", "factor")])
def test_vllm_works_out_no_parameter_of_yarn(edited, model_type, key):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0}
    assert weighbridge.audit(edited(model_type, rope_parameters=rope), runtime="vllm").passed
    report = weighbridge.audit(edited(model_type, rope_parameters=rope | {key: None}), runtime="vllm")
    assert not report.passed and only(report, "loader-limit").tensor == key
    # vLLM runs this model in transformers' class.
    assert weighbridge.audit(edited("llama", rope_parameters=rope | {key: None}), runtime="vllm").passed


@pytest.mark.parametrize("dense", [0, 2])
def test_experts_start_where_the_config_says(edited, dense):
    report = weighbridge.audit(edited("deepseek_v3", first_k_dense_replace=dense))
    assert not report.passed and only(report, "layer-unexpected").tensor == "model.layers.1"


def test_an_encoder_decoder_is_promised_to_no_runtime_that_cannot_run_it(tmp_path):
    source, packed = save_tiny_model("t5", tmp_path / "t5"), tmp_path / "packed"
    for runtime in SERVERS:
        with pytest.raises(weighbridge.RefusedError, match="encoder-decoder"):
            weighbridge.convert(source, packed, runtime=runtime, scheme="w8a16-g32")
    with pytest.raises(weighbridge.RefusedError, match="t5"):
        weighbridge.convert(source, packed, "compressed-tensors", runtime="transformers", scheme="w8a16-g32")
    weighbridge.convert(source, packed, "compressed-tensors", scheme="w8a16-g32")
    assert "loader-failed" in codes_of(weighbridge.audit(packed, runtime="transformers"))
    assert weighbridge.audit(packed).check("audit").profile.runtimes.keys() <= {"humming"}


@pytest.mark.parametrize("runtime", SERVERS)
def test_a_class_that_the_rules_have_not_met_is_warned_of_and_not_promised(edited, runtime):
    folder = edited("llama", architectures=["UnheardOfForCausalLM"], auto_map={"AutoModel": "a/b--c.Model"})
    assert codes_of(weighbridge.audit(folder, runtime=runtime), "warning") == {"loader-untried"}
    report = weighbridge.audit(folder)
    assert not codes_of(report, "warning") and runtime not in report.check("audit").profile.runtimes


def test_an_architecture_that_vllm_dropped_fails(edited):
    report = weighbridge.audit(edited("llama", architectures=["BaichuanForCausalLM"]), runtime="vllm")
    assert not report.passed and only(report, "loader-limit").found == "BaichuanForCausalLM"
