"""Biases against their weights, and against what the config says of them."""

from collections.abc import Iterator

from weighbridge.families import Role, family_of
from weighbridge.families.experts import expert_layout
from weighbridge.families.sizes import Sizes
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.verdicts import under_runtime


def check_biases(checkpoint: Checkpoint, headers_only: bool, runtime: str | None) -> Iterator[Finding]:
    family, config = family_of(checkpoint.config), text_config(checkpoint.config)
    sizes = Sizes(family.decoder, config)
    # Servers and a model's own code read settings for biases that transformers' class does not.
    is_open = any(
        value is True and "bias" in key and key not in family.decoder.defaults
        for key, value in config.items()
    )
    has_expert_biases = any(stack.bias for stack in expert_layout(checkpoint.config).saved)
    dense = [name.removesuffix(".weight") for name in checkpoint.tensors if name.endswith(".weight")]
    for module in (*dense, *checkpoint.weights):
        name, weight = f"{module}.bias", checkpoint.weights.get(module)
        bias, part = checkpoint.tensors.get(name), family.part(module)
        is_listed = (
            part is not None and part.role not in (Role.EXPERT, Role.HEAD, Role.TOWER) and not part.converted
        )
        is_promised = sizes.holds(part.bias) if part and is_listed else None
        if bias is None:
            if is_promised or (has_expert_biases and family.expert_bank(module)):
                message = "the architecture has a bias here, and the checkpoint has none"
                fix = "Copy it from the original model, unless the quantizer dropped it on purpose."
                yield Finding("bias-missing", "warning", message, tensor=name, fix=fix)
        elif weight is not None and bias.size != weight.shape[0]:
            message = "the bias does not have one value for each row of its weight"
            expected, found = str([weight.shape[0]]), str(list(bias.shape))
            fix = "Export the model again."
            yield Finding("shape-mismatch", "error", message, bias.file, name, expected, found, fix)
        # AutoGPTQ gave every layer a bias of zeros.
        elif is_promised is False and not is_open and not headers_only and bias.read_floats().any():
            message = "the config has no bias here, so loaders drop this one without an error"
            fix = "Set attention_bias or mlp_bias in the config, if the architecture has that setting."
            finding = Finding("bias-ignored-by-loader", "warning", message, bias.file, name, fix=fix)
            yield under_runtime(finding, runtime)
