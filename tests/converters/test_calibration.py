"""`convert --calibration`, from file to file."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weighbridge
from tests.support import fixtures
from tests.support.models import dense_twin, relative_error, save_model, save_tokenizer
from weighbridge import WeighbridgeError
from weighbridge.converters.quantizing.calibration import curvature
from weighbridge.converters.quantizing.calibration.text import read_windows
from weighbridge.inference.blocks import BlockRunner
from weighbridge.kernels.hessian import Hessian
from weighbridge.verifiers.model.text import BUILT_IN_TEXT

W4 = {"to": "compressed-tensors", "scheme": "w4a16-g32"}
NVFP4 = {"to": "compressed-tensors", "scheme": "nvfp4"}
WUSH = {"to": "nvfp4", "scheme": "nvfp4", "transform": "wush"}
TOKENS = 756
FIRST = "model.layers.0.self_attn"
CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=True, intermediate_size=128)


def calibrate(source, destination, text=BUILT_IN_TEXT, tokens=TOKENS, **options):
    report = weighbridge.convert(source, destination, calibration=text, calibration_tokens=tokens, **options)
    assert report.passed, report.findings
    return report


def codes_of(report):
    return {finding.code for finding in report.findings}


def windows_for(source):
    return torch.stack(read_windows(BUILT_IN_TEXT, weighbridge.open(source), TOKENS))


def logit_error(path, source, **options):
    tokens = windows_for(source)
    wanted = weighbridge.load_model(source, **CPU)(tokens).logits
    return relative_error(weighbridge.load_model(path, **CPU, **options)(tokens).logits, wanted)


def inputs_of(loaded, module, tokens):
    seen = []
    with loaded.get_submodule(module).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        loaded(tokens)
    return seen[0]


def edited(source, folder, change):
    folder = fixtures.writable_copy(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        W4,
        {"to": "gptq", "scheme": "w4a16-g32-asym"},
        {"to": "humming", "scheme": "w3a16-channel"},
        W4 | {"transform": "hadamard"},
        W4 | {"scheme": "nvfp4a16"},
        W4 | {"scheme": "mxfp4a16"},
        W4 | {"scheme": "fp8a16-tensor"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_gptq_is_closer_to_the_original_than_rounding_to_nearest(model, options, tmp_path):
    calibrate(model, tmp_path / "gptq", **options)
    weighbridge.convert(model, tmp_path / "nearest", **options)
    assert logit_error(tmp_path / "gptq", model) < 0.9 * logit_error(tmp_path / "nearest", model)


def test_rounding_to_nearest_is_the_same_with_calibration_and_results_repeat(model, tmp_path):
    weighbridge.convert(model, tmp_path / "plain", **W4)
    for name, options in {"rtn": W4 | {"method": "rtn"}, "first": WUSH, "second": WUSH}.items():
        calibrate(model, tmp_path / name, **options)
    stored = {path.parent.name: path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}
    assert stored["plain"] == stored["rtn"] and stored["first"] == stored["second"]


def test_the_report_has_each_blocks_error_on_the_quantized_blocks_inputs(model, tmp_path):
    check = calibrate(model, tmp_path / "w4", **W4).check("calibration")
    assert [layer.module for layer in check.layers] == ["model.layers.0", "model.layers.1"]
    quantized, outputs = dense_twin(weighbridge.open(tmp_path / "w4"), tmp_path / "twin"), []
    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(
        False
    )
    original.model.layers[0] = quantized.model.layers[0]
    for each in (original, quantized):
        each.model.layers[1].register_forward_hook(lambda *call: outputs.append(call[-1]))
        each(windows_for(model))
    shares = (outputs[1] - outputs[0]).norm(dim=-1) / outputs[0].norm(dim=-1)
    wanted = float(shares.square().mean().sqrt())
    assert check.layers[1].figures["relative_error"] == pytest.approx(wanted, rel=0.03)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("transform", ["identity", "wush"])
def test_the_state_dict_is_like_wushs_own_and_runs(scheme, transform, tmp_path):
    theirs = fixtures.fixture(f"nvfp4/wush-{scheme}-perblock.pt")
    base, path, text = fixtures.base_of(theirs), tmp_path / "state.pt", tmp_path / "tokens.jsonl"
    tokens = torch.randint(64, (1, 600), generator=torch.Generator().manual_seed(0))
    text.write_text(json.dumps({"input_ids": tokens[0].tolist()}))
    calibrate(base, path, text, to="nvfp4", scheme=scheme, transform=transform, allow_lossy=True)

    def outline(file):
        return {
            (module, field): (value.dtype, value.shape) if torch.is_tensor(value) else type(value)
            for module, record in torch.load(file, weights_only=True).items()
            for field, value in record.items()
        }

    assert outline(path) == outline(theirs)
    report = weighbridge.verify(path, base, base=base, checks="audit,weights,forward,model", max_tokens=64)
    assert report.passed, report.findings
    wanted = weighbridge.load_model(base, **CPU)(tokens[:, :32]).logits
    assert relative_error(weighbridge.load_model(path, base=base, **CPU)(tokens[:, :32]).logits, wanted) < 0.5


def test_wush_with_gptq_beats_plain_rounding_for_w4a4(model, tmp_path):
    calibrate(model, tmp_path / "wush", **WUSH)
    calibrate(model, tmp_path / "plain", to="nvfp4", scheme="nvfp4", method="rtn")
    assert logit_error(tmp_path / "wush", model) < 0.9 * logit_error(tmp_path / "plain", model)
    assert weighbridge.verify(tmp_path / "wush", model).passed


@pytest.mark.parametrize(
    ("options", "reach", "quantile"),
    [
        (NVFP4, 2688, None),
        (NVFP4 | {"to": "modelopt"}, 2688, 0.99),
        (NVFP4 | {"scheme": "fp8-static"}, 448, None),
        (WUSH, 2688, None),
        (WUSH | {"method": "rtn"}, 2688, 0.9),
    ],
)
def test_activation_scales_cover_the_inputs_behind_the_transform(model, options, reach, quantile, tmp_path):
    calibrate(model, tmp_path / "out", activation_quantile=quantile, **options)
    weights = weighbridge.open(tmp_path / "out").weights
    weight = weights[f"{FIRST}.k_proj"]
    inputs = inputs_of(weighbridge.load_model(model, **CPU), weight.name, windows_for(model)).numpy()
    if weight.input_transform:
        inputs = np.einsum("tbj,bij->tbi", inputs.reshape(-1, 4, 16), weight.input_transform.matrices())
    else:
        siblings = [weights[f"{FIRST}.{name}_proj"] for name in "qkv"]
        assert len({each.input_scale.scale.multipliers()[0] for each in siblings}) == 1
        assert len({each.global_scale and each.global_scale.multipliers()[0] for each in siblings}) == 1
    wanted = np.quantile(np.abs(inputs), quantile or 1) / reach
    assert weight.input_scale.scale.multipliers()[0] == pytest.approx(wanted, rel=0.025)


@pytest.mark.parametrize(("bare", "full"), [("nvfp4a16", "nvfp4"), ("fp8a16-tensor", "fp8-static")])
def test_calibration_alone_adds_scales_and_leaves_every_other_byte(model, bare, full, tmp_path):
    weighbridge.convert(model, tmp_path / "bare", to="compressed-tensors", scheme=bare)
    report = calibrate(tmp_path / "bare", tmp_path / "full", to="compressed-tensors", scheme=full)
    assert "scales alone" in report.check("calibration").summary
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("bare", "full"))
    assert all(value.view(torch.uint8).equal(after[name].view(torch.uint8)) for name, value in before.items())
    added = after.keys() - before.keys()
    assert len(added) == 14 and all(".input_" in name and 0 < after[name] < np.inf for name in added)


def test_the_scales_that_are_replaced_do_not_colour_the_new_ones(model, tmp_path):
    calibrate(model, tmp_path / "clipping", method="rtn", activation_quantile=0.5, **NVFP4)
    weighbridge.convert(model, tmp_path / "bare", to="compressed-tensors", scheme="nvfp4a16")
    stored = []
    for source in ("clipping", "bare"):
        calibrate(tmp_path / source, tmp_path / f"from-{source}", **NVFP4)
        stored.append((tmp_path / f"from-{source}" / "model.safetensors").read_bytes())
    assert stored[0] == stored[1]


@pytest.mark.parametrize("transform", ["hadamard", "wush"])
def test_weights_on_the_grid_are_not_damped_more_behind_a_transform(model, transform, tmp_path, monkeypatch):
    def onto_the_grid(tensors):
        for name in filter(lambda name: "proj" in name, tensors):
            tensors[name] = (tensors[name] * 20).round().clamp(-4, 4) / 32
            tensors[name][:, ::16] = 6 / 32

    source = edited(model, tmp_path, onto_the_grid)
    monkeypatch.setattr(curvature.Curvature, "stiffened", lambda *_: pytest.fail("a layer was done again"))
    calibrate(source, tmp_path / "out", **WUSH | {"transform": transform})


def test_workers_are_the_threads_of_the_calibration_alone(model, tmp_path, monkeypatch):
    before, seen, blocks = torch.get_num_threads(), [], BlockRunner.blocks
    monkeypatch.setattr(
        BlockRunner, "blocks", lambda self: seen.append(torch.get_num_threads()) or blocks(self)
    )
    calibrate(
        model, tmp_path / "out", tokens=128, to="fp8", scheme="fp8-static", method="rtn", workers=before + 1
    )
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


def test_a_dry_run_reads_the_text(model, tmp_path):
    (tmp_path / "text.json").write_text("[]")
    with pytest.raises(WeighbridgeError, match="too few"):
        weighbridge.convert(model, tmp_path / "out", calibration=tmp_path / "text.json", dry_run=True, **W4)


def test_a_full_gpu_is_an_error_with_a_way_out(model, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Hessian, "add", fail)
    with pytest.raises(WeighbridgeError, match="--device cpu"):
        calibrate(model, tmp_path / "out", **W4)


def test_a_quantized_source_is_requantized_with_its_biases(tmp_path):
    source = save_model(tmp_path / "dense", "qwen2", tokenizer=True, intermediate_size=128)
    weighbridge.convert(
        source, tmp_path / "rotor.pt", to="rotorquant", scheme="rotorquant", model_id="org/model"
    )
    for method in ("gptq", "rtn"):
        calibrate(tmp_path / "rotor.pt", tmp_path / method, base=source, method=method, **W4)
    bias = f"{FIRST}.q_proj.bias"
    assert load_file(tmp_path / "gptq" / "model.safetensors")[bias].equal(
        load_file(source / "model.safetensors")[bias]
    )
    tokens = windows_for(source)
    wanted = weighbridge.load_model(tmp_path / "rotor.pt", base=source, **CPU)(tokens).logits
    gptq, rtn = (
        relative_error(weighbridge.load_model(tmp_path / name, **CPU)(tokens).logits, wanted)
        for name in ("gptq", "rtn")
    )
    assert gptq < 0.9 * rtn


@pytest.mark.parametrize("options", [NVFP4, WUSH], ids=["plain", "wush"])
def test_an_expert_that_no_token_reached(options, tmp_path):
    source, text = save_model(tmp_path / "moe", "mixtral"), tmp_path / "tokens.jsonl"
    text.write_text(json.dumps({"input_ids": [7] * 64}))
    report = calibrate(source, tmp_path / "out", text, **options)
    assert {"expert-unreached", "activation-scale-borrowed", "hessian-singular"} <= codes_of(report)
    for weight in weighbridge.open(tmp_path / "out").weights.values():
        assert 0 < weight.input_scale.scale.multipliers()[0] < np.inf
    assert weighbridge.load_model(tmp_path / "out", **CPU)(torch.arange(40)[None]).logits.isfinite().all()


def test_a_layer_whose_weights_stray_is_redone_with_more_damping(model, tmp_path):
    options = W4 | {"scheme": "w8a16-channel"}
    nearest = weighbridge.convert(model, tmp_path / "nearest", **options).check("weights")
    found = calibrate(model, tmp_path / "gptq", tokens=100, damping=1e-6, **options).check("weights")
    assert 1 < found.figures["relative_error"] / nearest.figures["relative_error"] < 2.5


def test_inputs_that_are_all_zero_give_usable_scales(model, tmp_path):
    source = edited(model, tmp_path, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].zero_())
    assert "hessian-singular" in codes_of(calibrate(source, tmp_path / "out", **NVFP4))
    assert (
        0
        < weighbridge.open(tmp_path / "out").weights[f"{FIRST}.q_proj"].input_scale.scale.multipliers()[0]
        < 1
    )


def test_the_dicts_fixed_scale_is_reported_where_it_clips(model, tmp_path):
    source = edited(
        model, tmp_path, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].fill_(500)
    )
    report = calibrate(source, tmp_path / "state.pt", to="nvfp4", scheme="nvfp4", allow_lossy=True)
    assert "activations-clipped" in codes_of(report)


def test_a_head_is_rounded_to_nearest_and_never_given_a_guessed_scale(model, tmp_path):
    assert "layer-uncalibrated" in codes_of(calibrate(model, tmp_path / "w4", include="proj|lm_head", **W4))
    with pytest.raises(WeighbridgeError, match="lm_head: calibration cannot measure"):
        calibrate(model, tmp_path / "fp4", include="proj|lm_head", **NVFP4)


@pytest.mark.parametrize(
    "tensor", ["model.layers.1.input_layernorm.weight", "model.layers.1.mlp.down_proj.weight"]
)
@pytest.mark.parametrize("options", [W4, NVFP4 | {"method": "rtn"}], ids=["gptq", "rtn"])
def test_values_that_are_not_finite_stop_it(model, tensor, options, tmp_path):
    source = edited(model, tmp_path, lambda tensors: tensors[tensor][3].fill_(np.nan))
    with pytest.raises(WeighbridgeError, match=r"layers\.1.*NaN or infinite"):
        calibrate(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("destination", "options", "cause"),
    [
        ("out", NVFP4 | {"transform": "wush"}, "per-block"),
        ("out.pt", {"to": "rotorquant", "scheme": "rotorquant", "model_id": "org/model"}, "codebook"),
        ("out", W4 | {"activation_quantile": 0.9}, "has none"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(model, destination, options, cause, tmp_path):
    with pytest.raises(WeighbridgeError, match=cause):
        calibrate(model, tmp_path / destination, **options)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt", "Too short.", "11 tokens are too few"),
        ("a.jsonl", '{"text": "fine"}\n{"text": broken', "line 2: expected a JSON object"),
        ("a.txt", '{"prompt": "another key"}', "a.txt: expected a JSON object"),
        ("a.txt", '{"text": "cut\n{"text": "fine"}', "line 1: expected a JSON object"),
        ("a.txt", json.dumps([{"prompt": "word " * 40}], indent=2), "entry 1: expected a JSON object"),
        ("a.jsonl", json.dumps({"input_ids": [[5] * 40]}), "one flat list"),
        ("a.jsonl", '{"messages": [{"role": "user", "value": "Hi"}]}', 'and a "content"'),
        ("a.parquet", "PAR1" * 40, "export the calibration data"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}', "chat template"),
        ("a.jsonl", json.dumps({"input_ids": [9999] * 40}), "token 9999"),
    ],
)
def test_a_bad_calibration_file(model, cli, name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    flags = "--to", "compressed-tensors", "--scheme", "nvfp4", "--calibration", tmp_path / name
    code, _, err = cli("convert", model, tmp_path / "out", *flags)
    assert code == 2 and cause in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("document", [{"text": "word " * 8}, [{"text": "word " * 8}], ["word " * 8]], ids=str)
def test_a_json_document_is_never_read_as_prose(model, document, tmp_path):
    (tmp_path / "data").write_text(json.dumps(document, indent=2))
    (window,) = read_windows(tmp_path / "data", weighbridge.open(model))
    assert transformers.AutoTokenizer.from_pretrained(model).decode(window) == f"<s>{'word ' * 8}</s>"


@pytest.mark.parametrize("as_array", [False, True])
def test_records_of_text_and_messages_follow_one_another(model, as_array, tmp_path):
    folder, path = fixtures.writable_copy(model, tmp_path), tmp_path / "data.json"
    save_tokenizer(
        folder, "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
    )
    records = [
        {"text": "é\u2028" * 8, "id": 1},
        {"text": ""},
        {"messages": [{"role": "user", "content": "Hello"}]},
    ]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    path.write_bytes((json.dumps(records, indent=2) if as_array else lines).encode("utf-16"))
    (window,) = read_windows(path, weighbridge.open(folder))
    assert (
        transformers.AutoTokenizer.from_pretrained(folder).decode(window)
        == "<s>" + "é\u2028" * 8 + "</s>user: Hello"
    )
