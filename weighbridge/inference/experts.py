"""Mixtures of experts. transformers stacks a layer's experts in one tensor; checkpoints keep them apart."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

EXPERT_TENSOR = re.compile(r"(?P<bank>.+)\.\d+\.(?P<leaf>\w+)\.(?:weight|bias)")

# The names of an expert's projections, the one back to the hidden size last.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def is_stacked_bank(module: nn.Module) -> bool:
    """Whether the module follows transformers' common interface for experts."""
    return hasattr(module, "_apply_gate") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


def unstack(bank: Any, stored_leaves: Collection[str]) -> None:
    """Give a bank one empty Linear for each expert's projection, under the checkpoint's names."""
    gated = hasattr(bank, "gate_up_proj")
    layouts = _LAYOUTS[:3] if gated else _LAYOUTS[3:]
    *inward, outward = max(layouts, key=lambda leaves: len(set(leaves) & set(stored_leaves)))
    experts, hidden, inner = bank.down_proj.shape
    if getattr(bank, "is_transposed", False):
        hidden, inner = inner, hidden
    linear = partial(
        nn.Linear, bias=getattr(bank, "has_bias", False), device="meta", dtype=bank.down_proj.dtype
    )
    for stack in _STACKS:
        bank._parameters.pop(stack, None)
        bank._parameters.pop(f"{stack}_bias", None)
    for index in range(experts):
        parts = {leaf: linear(hidden, inner * (1 + gated) // len(inward)) for leaf in inward}
        bank.add_module(str(index), nn.ModuleDict(parts | {outward: linear(inner, hidden)}))
    bank.forward = partial(_run_experts, bank, experts, gated)


def _run_experts(
    bank: Any,
    experts: int,
    gated: bool,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    choices, shares = top_k_index.flatten(), top_k_weights.flatten()
    counts = torch.bincount(choices, minlength=experts).tolist()
    result = torch.zeros_like(hidden_states, dtype=torch.float32)
    # An index past the last expert stands for no expert.
    for index, picks in enumerate(choices.argsort(stable=True).split(counts)[:experts]):
        if not counts[index]:
            continue
        tokens = picks // top_k_index.shape[-1]
        *inward, outward = getattr(bank, str(index)).values()
        inputs = hidden_states[tokens]
        halves = [projection(inputs) for projection in inward]
        joined = torch.stack(halves, -2 if getattr(bank, "is_concatenated", True) else -1).flatten(-2)
        outputs = outward(bank._apply_gate(joined) if gated else bank.act_fn(joined))
        if getattr(bank, "has_post_expert_norm", False):
            outputs = bank._apply_post_expert_norm(outputs, choices[picks])
        result.index_add_(0, tokens, (outputs * shares[picks, None]).float())
    return result.to(hidden_states.dtype)
