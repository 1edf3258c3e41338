"""Tiny transformers models of many architectures, and a tokenizer for them."""

import json
from dataclasses import replace

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import weighbridge
from scripts.tiny_models import auto_class
from tests.support.weights import random_weight
from weighbridge.families import family_of
from weighbridge.formats.common.experts import restacked
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.ir.tensor import InMemory

VOCABULARY = 288
W4 = Scheme(integer(4), 1, 32, "BF16")

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2}
_SLIDING = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "phi3": _LLAMA,
    "gemma2": _LLAMA | _SLIDING | {"final_logit_softcapping": 1.0},
    "gemma3": {"text_config": _LLAMA | _SLIDING, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 96},
    "falcon": _SIZES | {"alibi": True},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen2_moe": _LLAMA
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": _LLAMA | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def save_model(folder, architecture="llama", seed=0, tokenizer=False, **settings):
    """Saved by transformers, so under the names that the architecture's published checkpoints have."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        architecture, **(ARCHITECTURES.get(architecture, _LLAMA) | settings)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    if tokenizer:
        save_tokenizer(folder)
    return folder


def save_tokenizer(folder, chat_template=None, shift=0):
    """One token a byte, after <pad>, <s> and </s>."""
    letters = list(np.roll(sorted(pre_tokenizers.ByteLevel.alphabet()), shift))
    core = Tokenizer(
        models.BPE({str(word): i for i, word in enumerate(["<pad>", "<s>", "</s>", *letters])}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **specials).save_pretrained(folder)


def with_random_codes(path, selects=None, scheme=W4, embeddings=False):
    """The checkpoint, with the selected matrices replaced by random quantized ones."""
    checkpoint = weighbridge.open(path)
    family = family_of(checkpoint.config)
    selects = selects or (
        lambda name: family.is_block_linear(name) or (embeddings and family.is_embedding(name))
    )
    tensors, weights = dict(checkpoint.tensors), {}
    for seed, (name, tensor) in enumerate(checkpoint.tensors.items()):
        module = name.removesuffix(".weight")
        if module != name and len(tensor.shape) == 2 and selects(module):
            weights[module] = random_weight(scheme, tensors.pop(name).shape, seed, name=module)
    return replace(checkpoint, weights=weights, tensors=tensors)


def dense_twin(checkpoint, folder):
    """What transformers itself loads from the weights of the plain reference decoder, in float32."""
    arrays = {name: checkpoint.effective_tensor(name).read_floats() for name in checkpoint.tensors}
    arrays |= {f"{module}.weight": checkpoint.dequantize(module) for module in checkpoint.weights}
    plain = {name: InMemory("F32", values) for name, values in arrays.items()}
    stacked = restacked(replace(checkpoint, weights={}, tensors=plain)).tensors
    folder.mkdir()
    tensors = {name: torch.tensor(tensor.read()).contiguous() for name, tensor in stacked.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    model, info = auto_class(checkpoint.config["model_type"]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.requires_grad_(False)


def some_tokens(windows=2, length=12, vocabulary=64):
    return torch.randint(3, vocabulary, (windows, length), generator=torch.Generator().manual_seed(0))


def relative_error(found, wanted):
    return float((found.float().cpu() - wanted).norm() / wanted.norm())


def typical_error(found, wanted):
    """The median over tokens, since one token that a router sends elsewhere would outweigh all the others."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
