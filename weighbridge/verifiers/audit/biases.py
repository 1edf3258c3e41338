"""Biases against their weights, and against what the config says of them."""

import re
from collections.abc import Iterator

from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.verdicts import under_runtime
from weighbridge.verifiers.audit.architectures import FAMILIES

_PROJECTION = re.compile(
    r"(?:(?:language_)?model\.)*layers\.\d+\.(?:self_attn\.(?P<attention>[qkv])|mlp\.(?:gate|up|down))_proj"
)


def check_biases(checkpoint: Checkpoint, headers_only: bool, runtime: str | None) -> Iterator[Finding]:
    config = text_config(checkpoint.config)
    dense = {
        name.removesuffix(".weight"): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.endswith("_proj.weight")
    }
    for module, weight in (dense | checkpoint.weights).items():
        name = f"{module}.bias"
        bias = checkpoint.tensors.get(name)
        match = _PROJECTION.fullmatch(module)
        is_promised = _is_promised(config, bool(match["attention"])) if match else None
        if bias is None:
            if is_promised:
                message = "the architecture has a bias here, and the checkpoint has none"
                fix = "Copy it from the original model, unless the quantizer dropped it on purpose."
                yield Finding("bias-missing", "warning", message, tensor=name, fix=fix)
        elif module in checkpoint.weights and bias.size != weight.shape[0]:
            message = "the bias does not have one value for each row of its weight"
            expected, found = str([weight.shape[0]]), str(list(bias.shape))
            fix = "Export the model again."
            yield Finding("shape-mismatch", "error", message, bias.file, name, expected, found, fix)
        # AutoGPTQ gave every layer a bias of zeros.
        elif is_promised is False and not headers_only and bias.read_floats().any():
            message = "the config has no bias here, so loaders drop this one without an error"
            fix = "Set attention_bias or mlp_bias in the config, if the architecture has that setting."
            finding = Finding("bias-ignored-by-loader", "warning", message, bias.file, name, fix=fix)
            yield under_runtime(finding, runtime)


def _is_promised(config: Json, in_attention: bool) -> bool | None:
    """None where the config does not settle it."""
    kind = str(config.get("model_type"))
    if kind not in FAMILIES or config.get("bias"):
        return None
    if not in_attention:
        return config.get("mlp_bias") is True
    if kind.startswith("qwen2"):
        return kind != "qwen2_moe" or config.get("qkv_bias") is not False
    return None if config.get("qkv_bias") else config.get("attention_bias") is True
