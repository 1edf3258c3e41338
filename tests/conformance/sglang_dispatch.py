"""Asks real SGLang, on a CPU, which method it gives each layer of checkpoint folders.

SGLang's own code reads the config, picks the quantization and creates each layer's parameters, which are then
compared with the stored tensors. Its model classes are not built, so the models must have Llama's names.
"""

import argparse
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from tests.conformance import workers
from tests.conformance.absent import stand_in_for

# Compiled kernels, and what only a running server needs.
_ABSENT = """sgl_kernel flashinfer aiter tvm_ffi deep_ep deep_gemm pplx_kernels petit_kernel kt_kernel pynvml
    torch_memory_saver torchvision xgrammar partial_json_parser meteorjson jsonschema referencing
    fastsafetensors opentelemetry dill gguf blake3 sentencepiece humming.ops.bench"""
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_CODES = ("weight_packed", "qweight", "weight")
_SCALES = ("weight_scale", "weight_scale_inv", "scales")


def pretend(gpu):
    import torch
    import transformers.image_utils
    import transformers.processing_utils  # noqa: F401

    stand_in_for(*_ABSENT.split())
    name, capability, processors = workers.GPUS[gpu]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=processors, total_memory=80 << 30
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, workers.always(answer))
    torch.version.cuda = "13.0"
    workers.pretend_to_humming(gpu)


def quantization_of(folder, config):
    import torch
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from transformers import AutoConfig

    model = ModelConfig.__new__(ModelConfig)
    model.hf_config = model.hf_text_config = AutoConfig.from_pretrained(folder)
    vars(model).update(model_path=folder, quantization=None, is_draft_model=False, revision=None)
    model._verify_quantization()
    quantization = get_quant_config(model, LoadConfig(), dict(_FUSED))
    if torch.cuda.get_device_capability() < divmod(quantization.get_min_capability(), 10):
        raise ValueError("the GPU is too old")
    if getattr(torch, config["dtype"]) not in quantization.get_supported_act_dtypes():
        raise ValueError("the quantization does not take the model's dtype")
    return quantization


def layers_of(config, quantization):
    """Each layer that SGLang builds for such a model, with the stored modules that it takes."""
    import torch
    from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shared = {"quant_config": quantization, "params_dtype": getattr(torch, config["dtype"])}
    alone = {"bias": False, "parallel_group": "replicated"} | shared
    ends = {"model.embed_tokens": VocabParallelEmbedding}
    ends |= {} if config["tie_word_embeddings"] else {"lm_head": ParallelLMHead}
    for name, kind in ends.items():
        yield kind(config["vocab_size"], hidden, prefix=name, enable_tp=False, **shared), [name]
    for block in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        shapes = {
            "self_attn.qkv_proj": (hidden, [queries, keys, keys]),
            "self_attn.o_proj": (queries, hidden),
        }
        if "moe_intermediate_size" in config:
            bank = f"{block}.mlp.experts"
            yield (
                experts(config, bank, **shared),
                [f"{bank}.0.{part}_proj" for part in ("gate", "up", "down")],
            )
        else:
            shapes |= {"mlp.gate_up_proj": (hidden, [inner, inner]), "mlp.down_proj": (inner, hidden)}
        for name, shape in shapes.items():
            parent, leaf = f"{block}.{name}".rsplit(".", 1)
            kind = MergedColumnParallelLinear if leaf in _FUSED else RowParallelLinear
            yield (
                kind(*shape, prefix=f"{parent}.{leaf}", **alone),
                [f"{parent}.{p}" for p in _FUSED.get(leaf, [leaf])],
            )


def experts(config, prefix, quant_config, params_dtype):
    """A bank with its parameters. The real constructor also needs a server's process groups."""
    import torch
    from sglang.srt.layers.moe import MoeRunnerConfig
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    bank = FusedMoE.__new__(FusedMoE)
    torch.nn.Module.__init__(bank)
    count, hidden, inner = config["num_local_experts"], config["hidden_size"], config["moe_intermediate_size"]
    sizes = {"num_experts": count, "hidden_size": hidden, "intermediate_size_per_partition": inner}
    vars(bank).update(
        sizes, num_local_experts=count, moe_tp_size=1, moe_ep_size=1, moe_ep_rank=0, layer_name=prefix
    )
    vars(bank).update(
        use_presharded_weights=False,
        num_fused_shared_experts=0,
        with_bias=False,
        use_triton_kernels=False,
        serves_fused_mxfp4=False,
    )
    bank.moe_runner_config = MoeRunnerConfig(
        **sizes, num_local_experts=count, top_k=2, params_dtype=params_dtype
    )
    bank.quant_method = quant_config.get_quant_method(bank, prefix) or UnquantizedFusedMoEMethod(False)
    extras = {"weight_loader": MagicMock(), "intermediate_size_full": inner, "moe_intermediate_size": inner}
    bank.quant_method.create_weights(layer=bank, params_dtype=params_dtype, **sizes, **extras)
    return bank


def misfit(layer, modules, tensors):
    """Why the stored codes cannot go into the layer: it has none, or room for another number of bytes."""
    own = [(re.sub(r"^w(13|2)_", "", name), parameter) for name, parameter in layer.named_parameters()]
    is_stored_quantized = any(f"{module}.{part}" in tensors for module in modules for part in _SCALES)
    is_built_quantized = any(name in _SCALES for name, _ in own)
    # Humming's Linear turns dense when it meets a dense weight.
    if is_built_quantized != is_stored_quantized and not (
        is_built_quantized and hasattr(layer, "is_fallback")
    ):
        return f"{modules[0]} is built {'quantized' if is_built_quantized else 'dense'}"
    room = sum(parameter.nbytes for name, parameter in own if name in _CODES and parameter.ndim > 1)
    stored = sum(
        tensors[name].nbytes for m in modules for part in _CODES if (name := f"{m}.{part}") in tensors
    )
    stored *= getattr(layer, "num_local_experts", 1)
    return (
        f"{modules[0]} has room for {room} bytes, not {stored}"
        if is_stored_quantized and room != stored
        else None
    )


def dispatch(folder):
    from safetensors.torch import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    tensors, result = load_file(Path(folder, "model.safetensors")), {"folder": folder, "loads": False}
    try:
        layers = list(layers_of(config, quantization_of(folder, config)))
    except Exception as error:
        return result | {"error": workers.describe(error)}
    reason = next(filter(None, (misfit(layer, modules, tensors) for layer, modules in layers)), None)
    return result | ({"error": reason} if reason else {"loads": True})


def choose_class(folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.utils import get_model_architecture

    try:
        get_model_architecture(ModelConfig(folder, trust_remote_code=False))
    except Exception as error:
        return {"folder": folder, "loads": False, "error": workers.describe(error)}
    return {"folder": folder, "loads": True}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workers.add_common_arguments(parser)
    parser.add_argument("--class-only", action="store_true", help="only read the config and choose a class")
    arguments, results = parser.parse_args(), workers.claim_output()
    workers.stay_local()
    logging.disable(logging.WARNING)
    pretend(arguments.gpu)
    workers.answer_each(arguments.folders, choose_class if arguments.class_only else dispatch, results)


if __name__ == "__main__":
    main()
