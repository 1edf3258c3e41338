import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.support import fixtures
from tests.support.models import (
    ARCHITECTURES,
    W4,
    dense_twin,
    edit_config,
    relative_error,
    save_model,
    some_tokens,
    with_random_codes,
)
from tests.support.weights import random_weight
from weighbridge import CheckpointError, UnsupportedError, WeighbridgeError
from weighbridge.families import Role, family_of
from weighbridge.inference.linear import PackedEmbedding, PackedLinear
from weighbridge.inference.loading import load_model
from weighbridge.ir.checkpoint import text_config
from weighbridge.ir.scheme import FP8_DYNAMIC, TransformKind
from weighbridge.ir.tensor import InMemory

EXACT = {"device": "cpu", "dtype": "float32"}
UP = "model.layers.1.mlp.up_proj"


def packed_count(model):
    return sum(isinstance(module, PackedLinear | PackedEmbedding) for module in model.modules())


def error_against_twin(model, checkpoint, folder):
    tokens = some_tokens() % model.get_input_embeddings().num_embeddings
    return relative_error(
        model(tokens.to(model.device)).logits, dense_twin(checkpoint, folder)(tokens).logits
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.filterwarnings("ignore:.*KV cache")
@pytest.mark.parametrize("path", fixtures.checkpoints(), ids=lambda path: path.name)
def test_every_fixture_runs_packed_and_gives_the_dense_models_logits(path, tmp_path):
    checkpoint = weighbridge.open(path, base=fixtures.base_of(path))
    if "vocab_size" not in text_config(checkpoint.config):
        with pytest.raises(WeighbridgeError):
            load_model(checkpoint)
        return
    model = load_model(checkpoint, **EXACT)
    # A router is no Linear in transformers, and a tied head runs on the embedding's codes.
    family = family_of(checkpoint.config)
    routers = sum(family.role(module) is Role.ROUTER for module in checkpoint.weights)
    heads = bool(family.ties_head) and any(map(family.is_token_embedding, checkpoint.weights))
    assert packed_count(model) == len(checkpoint.weights) - routers + heads
    error = error_against_twin(model, checkpoint, tmp_path / "twin")
    if any(weight.scheme.activations for weight in checkpoint.weights.values()):
        assert 1e-4 < error < 0.5
    else:
        assert error < 1e-4


def test_deepseek_v4s_grouped_linear_runs_packed(tmp_path):
    checkpoint = weighbridge.open(fixtures.fixture("vendor/fp8-deepseek-v4-published-names"))
    for module, weight in checkpoint.weights.items():
        checkpoint.weights[module] = replace(weight, scheme=replace(weight.scheme, activations=None))
    assert error_against_twin(load_model(checkpoint, **EXACT), checkpoint, tmp_path / "twin") < 1e-4


@pytest.mark.filterwarnings("ignore:.*held dequantized")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures_with_quantized_layers_and_embeddings(architecture, tmp_path):
    folder = save_model(tmp_path / "model", architecture)
    checkpoint = with_random_codes(folder, embeddings=True)
    model = load_model(checkpoint, **EXACT)
    assert packed_count(model) >= (len(checkpoint.weights) if architecture != "gpt2" else 3)
    assert error_against_twin(model, checkpoint, tmp_path / "twin") < 1e-4


def test_generate_gives_the_dense_models_tokens(llama, tmp_path):
    checkpoint = with_random_codes(llama)
    options = {"inputs": some_tokens(), "max_new_tokens": 8, "do_sample": False}
    wanted = dense_twin(checkpoint, tmp_path / "twin").generate(**options)
    assert load_model(checkpoint, **EXACT).generate(**options).tolist() == wanted.tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_runs_in_the_checkpoints_dtype_without_a_dense_copy(device, tmp_path):
    checkpoint = with_random_codes(save_model(tmp_path / "model", "qwen2_moe"))
    model = weighbridge.load_model(checkpoint, device=device)
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    plain = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    assert held - plain < sum(weight.size for weight in checkpoint.weights.values())
    assert error_against_twin(model, checkpoint, tmp_path / "twin") < 0.1
    assert model.generate(some_tokens(1).to(device), max_new_tokens=2, min_new_tokens=2).shape == (1, 14)


def test_a_tied_head_shares_its_embedding_unless_it_is_stored(tmp_path):
    checkpoint = weighbridge.open(save_model(tmp_path, "qwen2"))
    model = load_model(checkpoint, device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    checkpoint.tensors["lm_head.weight"] = InMemory("BF16", np.ones(model.lm_head.weight.shape))
    assert load_model(checkpoint, device="cpu").lm_head.weight.eq(1).all()


def test_conv1d_layers_that_a_quantizer_transposed_stay_packed(tmp_path):
    checkpoint = with_random_codes(save_model(tmp_path / "model", "gpt2"))
    weights = {
        name: replace(random_weight(W4, weight.shape[::-1]), transposed="conv1d")
        for name, weight in checkpoint.weights.items()
    }
    model = load_model(replace(checkpoint, weights=weights), **EXACT)
    assert packed_count(model) == len(weights)
    dense = {
        f"{n}.weight": InMemory("F32", replace(checkpoint, weights=weights).dequantize(n).T) for n in weights
    }
    twin = replace(checkpoint, weights={}, tensors=checkpoint.tensors | dense)
    assert error_against_twin(model, twin, tmp_path / "twin") < 1e-4


def test_a_bias_passes_through_the_output_transform_once(tmp_path):
    scheme = replace(W4, output_transform=TransformKind("shared", 16))
    checkpoint = with_random_codes(save_model(tmp_path / "model", "qwen2"), scheme=scheme)
    assert error_against_twin(load_model(checkpoint, **EXACT), checkpoint, tmp_path / "twin") < 1e-4


def test_a_quantized_router_is_held_dense_but_never_loses_its_activation_rounding(tmp_path):
    folder = save_model(tmp_path / "model", "mixtral")
    checkpoint = with_random_codes(folder, lambda name: name.endswith(".gate"))
    with pytest.warns(UserWarning, match="held dequantized"):
        model = load_model(checkpoint, **EXACT)
    assert error_against_twin(model, checkpoint, tmp_path / "twin") < 1e-4
    rounded = with_random_codes(
        folder, lambda name: name.endswith(".gate"), replace(W4, activations=FP8_DYNAMIC)
    )
    with pytest.raises(UnsupportedError, match="quantizes its activations"):
        load_model(rounded)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
    ],
)
def test_a_missing_tensor_is_an_error_and_never_random(architecture, name, tmp_path):
    checkpoint = with_random_codes(save_model(tmp_path, architecture))
    assert checkpoint.tensors.pop(name, None) or checkpoint.weights.pop(name.removesuffix(".weight"))
    with pytest.raises(CheckpointError, match=name.split("_moe")[-1]) as caught:
        load_model(checkpoint)
    assert caught.value.finding.code == "tensor-missing"


def test_a_misshapen_layer_is_an_error(llama):
    checkpoint = with_random_codes(llama)
    checkpoint.weights[UP] = random_weight(W4, (64, 96))
    with pytest.raises(CheckpointError, match=rf"{UP}.*expected \[96, 64\], found \[64, 96\]"):
        load_model(checkpoint)


def test_tensors_that_the_config_has_no_place_for_are_named(llama, tmp_path):
    folder = fixtures.writable_copy(llama, tmp_path)
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"model\.layers\.1\..*no place"):
        load_model(folder)


@pytest.mark.filterwarnings("error")
def test_a_model_saved_without_its_prefix_and_with_old_buffers(llama, tmp_path):
    folder = fixtures.writable_copy(llama, tmp_path)
    tensors = {
        name.removeprefix("model."): value for name, value in load_file(llama / "model.safetensors").items()
    }
    save_file(
        tensors | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}, folder / "model.safetensors"
    )
    wanted = load_model(llama, **EXACT)(some_tokens()).logits
    assert load_model(folder, **EXACT)(some_tokens()).logits.equal(wanted)


def test_a_state_dict_runs_with_or_without_its_bases_biases():
    path = fixtures.fixture("nvfp4/wush-nvfp4-perblock.pt")
    attention = load_model(path, base=fixtures.base_of(path)).model.layers[0].self_attn
    stored = weighbridge.open(fixtures.base_of(path)).tensors
    assert (attention.q_proj.bias is not None) == ("model.layers.0.self_attn.q_proj.bias" in stored)
    bare = load_model(path, base=fixtures.base_of(path), base_biases=False)
    assert bare.model.layers[0].self_attn.q_proj.bias is None


def test_a_config_cannot_bring_code(llama, tmp_path):
    folder = fixtures.writable_copy(llama, tmp_path)
    (folder / "own.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Model"}, attn_implementation="own-kernel")
    assert load_model(folder).config._attn_implementation == "sdpa"
    edit_config(folder, model_type="own")
    with pytest.raises(UnsupportedError, match="never run"):
        load_model(folder)


def test_generation_settings_are_read(llama, tmp_path):
    folder = fixtures.writable_copy(llama, tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}), "utf-16")
    assert load_model(folder).generation_config.eos_token_id == [5, 6]


def test_generate_uses_a_sidecars_cache_unless_told_not_to(tmp_path):
    weighbridge.convert(save_model(tmp_path / "model", head_dim=64), tmp_path / "packed", to="turboquant")
    caches = []
    for wanted in (True, False):
        model = load_model(tmp_path / "packed", device="cpu", sidecar_cache=wanted)
        output = model.generate(some_tokens(), max_new_tokens=2, return_dict_in_generate=True)
        caches.append({type(value).__name__ for value in output.values()})
    assert "TurboQuantCache" in caches[0] - caches[1]


def test_unapplied_kv_scales_give_a_warning():
    with pytest.warns(UserWarning, match="KV cache are not applied"):
        load_model(fixtures.fixture("compressed-tensors/fp8-static-kv"))


def test_a_packed_model_cannot_be_saved_as_if_dense(llama, tmp_path):
    with pytest.raises(WeighbridgeError, match=r"weighbridge\.convert"):
        load_model(with_random_codes(llama)).save_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options", [{"device": "cuda:99"}, {"device": "abacus"}, {"dtype": torch.int8}], ids=str
)
def test_bad_options_are_refused(llama, options):
    with pytest.raises(WeighbridgeError, match=r"cuda:99|abacus|int8"):
        load_model(llama, **options)
