import copy

import pytest
import torch
import transformers

import weighbridge
from tests.support.models import ARCHITECTURES, relative_error, save_model, some_tokens
from tests.support.sidecars import FUSED, TURBOKV, edit
from weighbridge.inference.kv_cache import TurboQuantCache, attach_sidecar_cache, cache_keyword, held_bytes
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.kernels.kv.codec import MODES, MixedCodec, make_codec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
_LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXTRAS = {
    "deepseek_v3": _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
    "qwen3_5_text": _LINEAR | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
}


def tiny_config(architecture="llama", **changes):
    settings = ARCHITECTURES.get(architecture, ARCHITECTURES["llama"]) | EXTRAS.get(architecture, {})
    return transformers.AutoConfig.for_model(architecture, **(settings | changes))


def tiny_model(architecture="llama"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(architecture)).eval().to(DEVICE)


def generate(model, tokens, cache=None, count=6, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    options |= {
        "max_new_tokens": count,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    options |= {} if cache is None else {cache_keyword(model): cache}
    return model.generate(tokens.to(model.device), attention_mask=mask.to(model.device), **options)


def states(tokens, seed=0, batch=2):
    return torch.randn((batch, 2, tokens, 64), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *(("llama", {"mode": mode}) for mode in MODES),
        ("llama", {"residual_length": 3, "compress_values": False}),
        ("gemma2", {"residual_length": 5}),
        *((name, {}) for name in ("gpt2", "phi3", "deepseek_v3", "qwen3_5_text")),
    ],
)
def test_an_8_bit_cache_generates_what_a_dense_one_does(architecture, settings):
    model, tokens = tiny_model(architecture), some_tokens(2, 9)
    mask = torch.ones_like(tokens)
    mask[0, :4] = 0
    for options in ({}, {"num_beams": 2}):
        dense = generate(model, tokens, mask=mask, **options)
        packed = generate(model, tokens, TurboQuantCache(model.config, 8, **settings), mask=mask, **options)
        assert 0 < relative_error(packed.logits[1], dense.logits[1].cpu()) < 0.03
        assert relative_error(packed.logits[2], dense.logits[2].cpu()) < 0.03
        assert torch.equal(packed.logits[0], dense.logits[0])


@pytest.mark.parametrize("mode", MODES)
def test_each_token_is_encoded_once(mode):
    cache, prompt = TurboQuantCache(tiny_config(), mode=mode, key_bits=3, value_bits=2), states(40)
    prompt[..., 5:9] *= 20
    assert cache.update(prompt, prompt, 0)[0] is prompt
    layer = cache.layers[0]
    records, codec = layer.keys.clone(), layer.streams[0].codec
    assert records.dtype == torch.uint8 and isinstance(codec, MixedCodec) == (mode == "mixed")
    assert (records.shape[-1], layer.values.shape[-1]) == ({"mse": 28, "paper": 32, "mixed": 35}[mode], 20)
    for step in range(200):
        new = states(1, step + 1)
        keys, _ = cache.update(new, new, 0)
    assert torch.equal(layer.keys[:, :, :40], records) and torch.equal(keys[:, :, -1:], new)
    torch.testing.assert_close(keys[:, :, :40], codec.decode(records))
    assert cache.nbytes == 2 * 2 * 240 * (records.shape[-1] + 20)
    queries = states(3, 7)
    torch.testing.assert_close(
        cache.scores(queries, 0), queries @ codec.decode(layer.keys).mT, atol=5e-3, rtol=1e-4
    )


def test_the_exact_tail_follows_every_operation():
    cache, all_keys = TurboQuantCache(tiny_config(), residual_length=6), states(20)

    def exact_tokens(start, stop):
        keys, _ = cache.update(all_keys[:, :, start:stop], all_keys[:, :, start:stop], 0)
        assert relative_error(keys, all_keys[:, :, :stop].cpu()) < 0.12
        return [token for token in range(stop) if torch.equal(keys[:, :, token], all_keys[:, :, token])]

    assert exact_tokens(0, 4) == [0, 1, 2, 3]
    assert exact_tokens(4, 7) == [4, 5, 6]
    cache.crop(-1)
    order = torch.tensor([3, 0, 1], device=DEVICE)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(order)
    cache.reorder_cache(torch.tensor([2, 0, 0], device=DEVICE))
    all_keys, cache = all_keys[[0, 1, 1]], copy.deepcopy(cache)
    assert exact_tokens(6, 8) == [4, 5, 6, 7]
    assert exact_tokens(8, 10) == [4, 5, 6, 7, 8, 9]
    assert exact_tokens(10, 11) == [10]
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length(), exact_tokens(0, 2)) == (0, 0, [0, 1])


def stored_dtypes(cache):
    for index in range(len(cache.layers)):
        cache.update(states(2).bfloat16(), states(2).bfloat16(), index)
    letters = {torch.uint8: "p", torch.bfloat16: "d"}
    return " ".join(letters[layer.keys.dtype] + letters[layer.values.dtype] for layer in cache.layers)


def test_layers_and_values_can_stay_dense():
    config = tiny_config(num_hidden_layers=6)
    assert stored_dtypes(TurboQuantCache(config, compress_values="boundary")) == "pd pd pp pp pd pd"
    assert (
        stored_dtypes(TurboQuantCache(config, compress_values=False, skip_layers=[0, 4]))
        == "dd pd pd pd dd pd"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fast"}, "the mode must be"),
        ({"value_bits": 0}, "not 0"),
        ({"skip_layers": [2]}, "layers 0 to 1"),
        ({"skip_layers": [0, 1]}, "no layer is left"),
        ({"compress_values": "keys"}, "compress_values"),
        ({"residual_length": -1}, "negative"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(WeighbridgeError, match=message):
        TurboQuantCache(tiny_config(), **arguments)


def test_a_sidecar_selects_its_librarys_code(tmp_path):
    folder = tmp_path / "out"
    weighbridge.convert(save_model(tmp_path / "dense"), folder, to="turboquant", sidecar="turbokv")
    for source in (folder, folder / TURBOKV):
        cache = TurboQuantCache.from_sidecar(tiny_config(), source)
        assert stored_dtypes(cache) == "dd pp" and cache.layers[1].residual_length == 128
        keys = states(2).bfloat16()
        assert torch.equal(cache.layers[1].keys, make_codec(keys, 4, seed=43, library="turbokv").encode(keys))
    (folder / "model.safetensors").unlink()
    for changes in ({"num_hidden_layers": 3}, {"head_dim": 32}):
        with pytest.raises(WeighbridgeError, match="does not match"):
            TurboQuantCache.from_sidecar(tiny_config(**changes), folder)
    (folder / TURBOKV).write_text('{"method": "turboquant", "status": "release-sidecar", "contexts": []}')
    with pytest.raises(WeighbridgeError, match="release record"):
        TurboQuantCache.from_sidecar(tiny_config(), folder / TURBOKV)
    with pytest.raises(WeighbridgeError, match="has no"):
        TurboQuantCache.from_sidecar(tiny_config(), tmp_path / "dense")


def test_a_loaded_model_generates_with_its_sidecars_cache(tmp_path):
    dense, folder, tokens = save_model(tmp_path / "dense"), tmp_path / "out", some_tokens(1, 5)
    weighbridge.convert(dense, folder, to="turboquant", kv_bits=3)
    edit(folder / "generation_config.json", {"cache_implementation": "static"})
    model = weighbridge.load_model(folder)
    assert not attach_sidecar_cache(model, weighbridge.open(dense))

    def cache_of(model, **options):
        output = generate(model, tokens, count=3, min_new_tokens=3, **options)
        return output.get("cache") or output.get("past_key_values")

    for each in (model, model, copy.deepcopy(model)):
        assert cache_of(each).layers[0].keys.shape == (1, 2, 7, 16 * 3 // 8 + 4)
    assert isinstance(cache_of(model, num_beams=2), TurboQuantCache)
    assert isinstance(cache_of(model, prompt_lookup_num_tokens=2), TurboQuantCache)
    own = transformers.DynamicCache(config=model.config)
    assert cache_of(model, cache=own) is own and cache_of(model, use_cache=False) is None
    assert type(cache_of(model, cache_implementation="dynamic")) is transformers.DynamicCache
    assert type(cache_of(weighbridge.load_model(folder, sidecar_cache=False))) is transformers.StaticCache
    edit(folder / FUSED, {"recipe.bits": 9})
    with pytest.raises(WeighbridgeError, match=r"recipe\.bits"):
        weighbridge.load_model(folder)


@pytest.fixture(scope="module")
def smol():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Without native bfloat16 a CPU is several times faster in float32, which gives the same records.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name, padding_side="left")


@pytest.mark.network
@pytest.mark.parametrize("mode", MODES)
def test_a_real_model_answers_in_every_mode(smol, mode):
    model, tokenizer = smol

    def continuations(texts, cache=None, **options):
        batch = tokenizer(texts, return_tensors="pt", padding=True)
        cache = TurboQuantCache(model.config, 4, mode=mode) if cache is None else cache
        output = generate(model, batch.input_ids, cache, 4, batch.attention_mask, **options).sequences
        assert cache.layers[0].keys.dtype == torch.uint8
        return tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :])

    # The answers come after the first new token, which the prompt's exact keys produce.
    counting, letters = "one, two, three, four, five", "The alphabet begins: A, B, C, D, E, F"
    cache = TurboQuantCache(model.config, 4, mode=mode)
    [first] = continuations([counting], cache)
    assert first.startswith(", six")
    assert continuations([f"{counting}{first}, eight"], cache)[0].startswith(", nine")
    assert continuations([counting], num_beams=2)[0].startswith(", six")
    assert [text[:3] for text in continuations([counting, letters])] == [", s", ", G"]


@pytest.mark.network
def test_the_4_bit_cache_of_a_real_model_is_small(smol):
    model, _ = smol
    packed, dense = TurboQuantCache(model.config, 4), transformers.DynamicCache(config=model.config)
    for cache in (packed, dense):
        generate(model, some_tokens(1, 8), cache, count=2)
    bfloat16_bytes = held_bytes(dense) / 2
    assert bfloat16_bytes / packed.nbytes >= 3.5
