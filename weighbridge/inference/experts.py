"""Mixtures of experts. transformers stacks a layer's experts in one tensor; checkpoints keep them apart."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from weighbridge.families.experts import ExpertLayout


def is_stacked_bank(module: nn.Module) -> bool:
    """Whether the module follows transformers' common interface for experts, or is Llama 4's older one."""
    has_stacks = getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    return has_stacks and (hasattr(module, "_apply_gate") or _takes_routed_tokens(module))


def unstack(bank: Any, layout: ExpertLayout, stored_members: Collection[str]) -> None:
    """Give a bank one empty Linear for each expert's projection, under the checkpoint's names."""
    stacks = [stack.name.rpartition(".")[2] for stack in layout.loaded]
    halves = [f"{half}_proj" for stack in stacks for half in stack.removesuffix("_proj").split("_")]
    *inward, outward = max((layout.members, halves, stacks), key=lambda own: len({*own} & {*stored_members}))
    experts, hidden, inner = bank.down_proj.shape
    if getattr(bank, "is_transposed", layout.loaded[0].transposed):
        hidden, inner = inner, hidden
    gated = hasattr(bank, "gate_up_proj")
    linear = partial(
        nn.Linear, bias=getattr(bank, "has_bias", False), device="meta", dtype=bank.down_proj.dtype
    )
    for name, _ in list(bank.named_parameters(recurse=False)):
        if name.removesuffix("_bias") in stacks:
            delattr(bank, name)
    for index in range(experts):
        parts = {leaf: linear(hidden, inner * (1 + gated) // len(inward)) for leaf in inward}
        bank.add_module(str(index), nn.ModuleDict(parts | {outward: linear(inner, hidden)}))
    if _takes_routed_tokens(bank):
        bank.forward = partial(_run_routed_tokens, bank, experts)
    else:
        bank.forward = partial(_run_experts, bank, experts, gated)


def _takes_routed_tokens(bank: nn.Module) -> bool:
    return type(bank).__name__ == "Llama4TextExperts"


def _run_routed_tokens(bank: Any, experts: int, hidden_states: torch.Tensor) -> torch.Tensor:
    """Each expert gets every token, times its score. That is zero for those not routed to it."""
    copies = hidden_states.view(experts, -1, hidden_states.shape[-1])
    result = torch.zeros_like(copies)
    for index, tokens in enumerate(copies):
        if (routed := tokens.any(-1)).any():
            *inward, outward = getattr(bank, str(index)).values()
            inputs = tokens[routed]
            gate, up = torch.cat([projection(inputs) for projection in inward], -1).chunk(2, -1)
            result[index, routed] = outward(up * bank.act_fn(gate))
    return result.view_as(hidden_states)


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
