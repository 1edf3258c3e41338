"""Where transformers would fail on a valid compressed-tensors checkpoint, or compute something else."""

from collections.abc import Iterator

from weighbridge.families.experts import is_built_split
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.formats.compressed_tensors.arguments import group_config, storage_format
from weighbridge.ir.scheme import FP4, FP8
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.transformers.architectures import USE_DENSE


def limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.is_embedding:
        yield limit("transformers cannot load a quantized embedding", USE_DENSE)
    elif use.is_head and use.family.ties_head:
        message = "transformers cannot load a quantized head while the config ties it to the embedding"
        yield limit(message, USE_DENSE)
    elif use.is_expert:
        yield from _expert_limits(use)
    if use.scheme.element == FP4 and use.dtype != "BF16" and not use.is_expert:
        message = "transformers decodes FP4 to bfloat16, and then fails in a model of another dtype"
        yield limit(message, "Add --dtype bfloat16.")
    size = use.scheme.activations.group_size if use.scheme.activations else 0
    if size and use.columns > size and use.columns % size and not use.is_expert:
        yield limit("transformers rounds activations only in whole groups", found=f"{use.columns} columns")


def _expert_limits(use: Use) -> Iterator[Problem]:
    """The loader decodes experts with its own code, to stack them."""
    scheme = use.scheme
    if scheme.global_scale:
        message = (
            "transformers drops the global scale of NVFP4 experts, and gives wrong logits without an error"
        )
        yield limit(message, USE_DENSE, Effect.UNAPPLIED)
    elif scheme.zero:
        yield limit("transformers cannot load experts with zero points", USE_DENSE)
    elif storage_format(scheme) == "int-quantized":
        yield limit("transformers cannot load W8A8 integer experts", USE_DENSE)
    elif scheme.element == FP8 and scheme.grid(use.rows, use.columns) not in ((1, 1), (use.rows, 1)):
        yield limit("transformers cannot load FP8 experts with group or block scales", USE_DENSE)


def mixed_experts(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The loader decodes all experts of a model by one config group."""
    experts = [
        (group_config(use.scheme)["weights"], names) for use, names in stored.uses.items() if use.is_expert
    ]
    if others := next((names for weights, names in experts if weights != experts[0][0]), None):
        message = "transformers decodes all experts by one scheme, and this model's have several"
        yield limit(message, USE_DENSE).at(others[:1])
    if is_built_split(stored.checkpoint.config, stored.format):
        if stacks := [stack.tensor_name for stack in dense_stacks(stored.checkpoint)]:
            message = "transformers reads this model's experts only one by one, and leaves stacks unread"
            fix = "Split them with `weighbridge convert SRC DST --to compressed-tensors`."
            yield limit(message, fix, Effect.UNAPPLIED).at(stacks)
        return
    dense = next(filter(stored.family.expert_bank, stored.dense_matrices), None)
    # Only its FP8 path lets dense experts through.
    if dense and any(use.scheme.element != FP8 for use in stored.uses):
        yield limit("transformers cannot load dense experts in a quantized model", USE_DENSE).at([dense])
