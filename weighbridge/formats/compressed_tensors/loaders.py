"""Where transformers or vLLM would fail on a valid checkpoint, or compute something else."""

from collections.abc import Iterator

from weighbridge.families import family_of
from weighbridge.formats.adapter import Target
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.compressed_tensors.arguments import group_config, storage_format
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP4, FP8, Scheme
from weighbridge.ir.weight import Weight

_USE_DENSE = "For transformers, convert with --to dense, or run it with weighbridge.load_model."
_FOLD = "Fold the transforms in with --to dense, or with a --scheme that has none."


def loader_warnings(checkpoint: Checkpoint, target: Target) -> Iterator[Finding]:
    for module, weight in checkpoint.weights.items():
        scheme = weight.scheme
        if scheme.input_transform or scheme.output_transform:
            yield from _transform_warnings(checkpoint, module)
        if message := _module_limit(checkpoint, weight):
            yield Finding("loader-limit", "warning", message, tensor=module, fix=_USE_DENSE)
        if scheme.element == FP4 and target.dtype == "F16":
            message = "transformers decodes FP4 to bfloat16, and then fails in a float16 model"
            yield Finding("loader-limit", "warning", message, tensor=module, fix="Add --dtype bfloat16.")
    yield from _mixed_experts(checkpoint)


def expert_limit(scheme: Scheme, rows: int, columns: int) -> str | None:
    """Why transformers cannot run such an expert. It decodes experts with its own code, to stack them."""
    if scheme.global_scale:
        return "transformers drops the global scale of NVFP4 experts, and gives wrong logits without an error"
    if scheme.zero:
        return "transformers cannot load experts with zero points"
    if storage_format(scheme) == "int-quantized":
        return "transformers cannot load W8A8 integer experts"
    if scheme.element == FP8 and scheme.grid(rows, columns) not in ((1, 1), (rows, 1)):
        return "transformers cannot load FP8 experts with group or block scales"
    return None


def _module_limit(checkpoint: Checkpoint, weight: Weight) -> str | None:
    family = family_of(checkpoint.config)
    if family.is_embedding(weight.name):
        return "transformers cannot load a quantized embedding; vLLM can"
    if family.is_head(weight.name) and family_of(checkpoint.config).ties_head:
        return "transformers cannot load a quantized head while the config ties it to the embedding"
    return expert_limit(weight.scheme, *weight.shape) if family.expert_bank(weight.name) else None


def _transform_warnings(checkpoint: Checkpoint, module: str) -> Iterator[Finding]:
    family = family_of(checkpoint.config)
    message = "transformers ignores transforms and gives wrong logits without an error"
    yield Finding("transform-ignored-by-loader", "warning", message, tensor=module, fix=_USE_DENSE)
    if family.expert_bank(module) or family.is_embedding(module) or family.is_head(module):
        message = "vLLM applies no transform to experts, embeddings or the head"
        yield Finding("transform-ignored-by-loader", "warning", message, tensor=module, fix=_FOLD)
    elif f"{module}.bias" in checkpoint.tensors:
        message = "vLLM cannot run a layer that has both a transform and a bias"
        yield Finding("loader-limit", "warning", message, tensor=module, fix=_FOLD)


def _mixed_experts(checkpoint: Checkpoint) -> Iterator[Finding]:
    """transformers decodes all experts of a model by one config group."""
    family = family_of(checkpoint.config)
    experts = {
        weight.scheme: module for module, weight in checkpoint.weights.items() if family.expert_bank(module)
    }
    described = {module: group_config(scheme)["weights"] for scheme, module in experts.items()}
    first = next(iter(described.values()), None)
    if other := next((module for module, weights in described.items() if weights != first), None):
        message = "transformers decodes all experts by one scheme, and this model's have several"
        yield Finding("loader-limit", "warning", message, tensor=other, fix=_USE_DENSE)
    dense = next(filter(family.expert_bank, dense_matrices(checkpoint)), None)
    # Only its FP8 path lets dense experts through.
    if dense and any(weight.scheme.element != FP8 for weight in checkpoint.weights.values()):
        message = "transformers cannot load dense experts in a quantized model"
        yield Finding("loader-limit", "warning", message, tensor=dense, fix=_USE_DENSE)
