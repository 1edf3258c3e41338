"""The conversions that the rules are held against: every scheme on a few models, and a few on every model."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import weighbridge
from scripts.tiny_models import VOCABULARY, save_tiny_model
from tests.conformance.published import as_published
from weighbridge.families.experts import expert_layout

CT = "compressed-tensors"
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 2}
_WIDE_EXPERTS = _WIDE | {"moe_intermediate_size": 256}
_ODD = _WIDE | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
# Models for the schemes. They are wide enough for blocks of 128, and the odd ones are 4.5 blocks wide.
SCHEME_MODELS = {
    "dense": ("llama", _WIDE),
    "experts": ("qwen3_moe", _WIDE_EXPERTS),
    "odd": ("qwen2", _ODD | {"intermediate_size": 192, "layer_types": None, "tie_word_embeddings": True}),
    "odd-experts": ("qwen3_moe", _ODD | {"moe_intermediate_size": 192, "num_hidden_layers": 1}),
}
# vLLM has no class for these, and its transformers backend refuses them.
REFUSED_BY_VLLM = """
    bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small cpmant diffllama
    falcon_mamba git gpt_neo gpt_neox_japanese jamba lara_mini mamba marian mbart megatron-bert minimax
    molmo3 mpt mvp openai-gpt pegasus plbart prophetnet qwen4 qwen4_moe qwen4_moe_text qwen4_text
    recurrent_gemma rembert roformer rwkv trocr whisper xglm xlm xlnet xlstm
""".split()  # noqa: SIM905
# vLLM builds these, and leaves a parameter unfilled even from the dense tiny model.
UNFILLED_IN_VLLM = ("laguna", "minicpm_ocr")
_MANY_HEADS = {"linear_num_value_heads": 32}
# Sizes that vLLM derives, or without which a layer has too few rows for some formats.
_SIZES_FOR_VLLM = {
    "falcon": {"ffn_hidden_size": 512},
    "qwen3_5_text": _MANY_HEADS,
    "qwen3_5_moe_text": _MANY_HEADS,
}
_INTEGERS = """w4a16-g128 w4a16-g64 w4a16-g32-asym w4a16-g16 w4a16-g256 w4a16-channel
    w4a16-channel-asym w8a16-g64 w8a16-channel w8a16-g128-asym w2a16-g64 w3a16-g128
    w3a16-g64-asym w5a16-g128-asym w6a16-g128"""
_OTHERS = """w8a8 w4a8-g128 w4a8-channel w8a8-g128 fp8 fp8-block fp8-static fp8a16 fp8a16-tensor
    nvfp4 nvfp4a16 mxfp4 mxfp4a16 mxfp8 mxfp8a16"""
SCHEMES = {
    CT: f"{_INTEGERS} {_OTHERS}".split(),
    "humming": f"{_INTEGERS} {_OTHERS}".split(),
    "gptq": [name for name in _INTEGERS.split() if name[1] in "2348"],
    "awq": [name for name in _INTEGERS.split() if name[1] == "4"],
    "fp8": ["fp8-block", "fp8-static", "fp8a16-tensor", "mxfp8"],
    "modelopt": ["nvfp4", "nvfp4a16", "fp8", "fp8-static", "fp8-block", "mxfp8"],
}
# The scheme that each format gets on every architecture. Groups of 32 fit every tiny model.
USUAL = {
    CT: "w4a16-g32",
    "humming": "w4a16-g32",
    "gptq": "w4a16-g32",
    "awq": "w4a16-g32",
    "modelopt": "nvfp4a16",
}
_CALIBRATED = ("fp8-static", "nvfp4")
# Each is one conversion, or two in a row.
VARIANTS = {
    "attention": [{"include": "self_attn"}],
    "mlp": [{"include": "mlp"}],
    "no-first-layer": [{"exclude": r"layers\.0\."}],
    "no-down": [{"exclude": "down_proj"}],
    "head": [{"include": "_proj|lm_head"}],
    "embedding": [{"include": "_proj|embed_tokens"}],
    "mixed": [{"scheme": "w8a16-g64"}, {"include": r"layers\.1\.mlp|layers\.0\.self_attn"}],
    "hadamard": [{"transform": "hadamard"}],
    "float16": [{"dtype": "float16"}],
}
# Whatever its names, a model's second block stays dense: the ignore list must then name every kind of layer.
_ONE_BLOCK_DENSE = [{"exclude": r"^(?:(?!\.\d+\.).)*\.1\."}]


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    scheme: str
    variant: str = ""
    steps: list = field(default_factory=lambda: [{}], compare=False)

    def __str__(self):
        return "+".join(filter(None, (self.model, self.format, self.scheme, self.variant)))


def scheme_cases():
    for to, schemes in SCHEMES.items():
        for scheme in schemes:
            yield from (Case(model, to, scheme) for model in ("dense", "experts"))
            if re.search("g64$|g32|channel$|^fp8$|block|fp[48]a16$", scheme):
                yield from (Case(model, to, scheme) for model in ("odd", "odd-experts"))
    for to, scheme in USUAL.items():
        for variant, steps in VARIANTS.items():
            yield from (Case(model, to, scheme, variant, steps) for model in ("dense", "experts"))
        yield Case("odd", to, scheme, "head", VARIANTS["head"])
        yield Case("experts", to, scheme, "router", [{"include": r"mlp\.gate$"}])


def architecture_cases(model_type):
    """With one block left dense, a conversion holds each kind of layer both quantized and not."""
    yield Case(model_type, CT, "fp8")
    yield Case(model_type, "fp8", "fp8a16-tensor", "one-block-dense", _ONE_BLOCK_DENSE)
    for to, scheme in USUAL.items():
        yield Case(model_type, to, scheme, "one-block-dense", _ONE_BLOCK_DENSE)
        # By default, stacked experts are split only where the rules say that they load.
        if expert_layout({"model_type": model_type}).saved:
            yield Case(model_type, to, scheme, "split", [{"include": r"experts\.\d"}])


def source_of(model, folder):
    """The dense model, which is saved on first use."""
    path = Path(folder) / model
    if not (path / "tokenizer.json").exists():
        model_type, settings = SCHEME_MODELS.get(model, (model, _SIZES_FOR_VLLM.get(model, {})))
        as_published(save_tiny_model(model_type, path, **settings))
    return path


def dense_models(folder, chosen):
    """Those of the chosen model types that transformers builds small."""
    for model_type in chosen:
        with suppress(Exception):  # each of the others fails in its own way
            yield source_of(model_type, folder)


def convert(case, source, folder):
    """The converted folder, or None where Weighbridge refuses to write it."""
    text = Path(folder) / "calibration.txt"
    text.write_text(" ".join(f"t{index * 37 % VOCABULARY}" for index in range(256)))
    for index, step in enumerate(case.steps, start=1 - len(case.steps)):
        options = {"scheme": case.scheme, "verify": False, "overwrite": True, "workers": 1} | step
        if options["scheme"] in _CALIBRATED:
            options |= {"calibration": text, "calibration_tokens": 128, "method": "rtn"}
        destination = Path(folder) / (f"{case}.{-index}" if index else str(case))
        try:
            weighbridge.convert(source, destination, case.format, **options)
        except weighbridge.RefusedError:
            return None
        source = destination
    return source
