"""Tiny checkpoints that the compressed-tensors library itself quantizes and saves."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.transform import TransformConfig, apply_transform_config
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = torch.arange(3, 19)[None]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def tiny_model(model_type="llama", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **SIZES | settings), dtype=dtype
    )
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(0, 0.1)
    return model.eval()


def group(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"num_bits": 4, "group_size": 32} | weights}


@torch.no_grad()
def save_quantized(folder, model, groups, *, ignore=("lm_head",), transforms=None, compress=True, **settings):
    """Returns the logits that the library computes for `TOKENS`."""
    if transforms:
        apply_transform_config(model, TransformConfig(config_groups=transforms))
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=list(ignore), **settings)
    )
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
            module.quantization_status = QuantizationStatus.FROZEN
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model, None if compress else "dense")
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def _calibrate(module, arguments):
    for name, parameter in module.named_parameters(recurse=False):
        if name.endswith("_scale"):
            parameter.uniform_(0.02, 0.04)
    if arguments is None:
        return
    weight = module.weight
    height, width = arguments.block_structure or (
        len(weight) if arguments.strategy == "tensor" else 1,
        arguments.group_size or weight.shape[1],
    )
    cells = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    factor = None
    if arguments.strategy == "tensor_group":
        factor = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), arguments, factor)
    module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
    module.weight_zero_point.copy_(zeros.reshape(module.weight_scale.shape))
