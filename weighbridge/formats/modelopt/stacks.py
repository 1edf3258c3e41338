"""Stacking quantized experts again, in the few families whose exports keep them stacked."""

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import expert_module, split_blocks
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.dtypes import same_bytes
from weighbridge.ir.findings import Finding
from weighbridge.ir.rearranged import Concatenated
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor

_PARTS = ("weight", "weight_scale", "weight_scale_2", "input_scale", "bias")
Tensors = dict[str, Tensor]


def exported_stacks(config: Json) -> tuple[Stack, ...]:
    """Bare transposed parameters, as in Llama 4 and gpt-oss, or a module a member, as in Step 3.5."""
    stacks = expert_layout(config).saved
    is_bare = all(s.transposed and s.name == s.module and s.name.startswith("experts.") for s in stacks)
    if is_bare and text_config(config) is config:
        # Only the whole of Llama 4 was published. Of its decoder alone, vLLM takes split experts only.
        return stacks if any(stack.interleaved for stack in stacks) else ()
    return stacks if is_bare or all(s.name == f"{s.members[0]}.weight" for s in stacks) else ()


def needs_one_scale(config: Json) -> bool:
    """Whether loaders take only stacks with one global scale. Llama 4's also take split experts."""
    return any(stack.interleaved for stack in exported_stacks(config))


def restack(checkpoint: Checkpoint, tensors: Tensors) -> list[Finding]:
    """Replaces the experts' tensors by stacks, in each block where that changes no value."""
    stacks, notes = exported_stacks(checkpoint.config), []
    for block, experts in split_blocks(checkpoint).items() if stacks else ():
        modules = [
            expert_module(block, e, m) for stack in stacks for m in stack.members for e in range(experts)
        ]
        weights = [checkpoint.weights.get(module) for module in modules]
        if not any(weights):
            continue
        # In a transposed stack, ModelOpt's blocks and MX groups would run the other way.
        can_stack = all(
            weight
            and weight.is_plain
            and (weight.scheme.is_nvfp4 or not weight.scheme.cell_columns or not stacks[0].transposed)
            for weight in weights
        )
        joined = [_join(tensors, block, experts, stack) for stack in stacks] if can_stack else [None]
        if all(joined):
            for name in (f"{module}.{part}" for module in modules for part in _PARTS):
                tensors.pop(name, None)
            for own in filter(None, joined):
                tensors |= own
        elif needs_one_scale(checkpoint.config) or not stacks[0].transposed:
            message = "these experts fit no ModelOpt stack, so they are split, which no server reads here"
            fix = "A stack holds NVFP4 or FP8, with one global scale and one input scale for all experts."
            notes.append(Finding("loader-limit", "warning", message, tensor=f"{block}.experts", fix=fix))
    return notes


def _join(tensors: Tensors, block: str, experts: int, stack: Stack) -> Tensors | None:
    is_bare = stack.name == stack.module
    joined: Tensors = {}
    for part in _PARTS:
        names = [[f"{expert_module(block, e, m)}.{part}" for m in stack.members] for e in range(experts)]
        found = [tensors[name] for members in names for name in members if name in tensors]
        if not found:
            continue
        if len(found) < experts * len(stack.members) or len({(t.dtype, t.shape) for t in found}) > 1:
            return None
        if not is_bare:
            joined[f"{block}.{stack.module}.{part}"] = Concatenated((experts, *found[0].shape), found)
            continue
        name = f"{block}.{stack.name}" + ("" if part == "weight" else f"_{part}")
        if found[0].shape:
            joined[name] = stack.join([[tensors[member] for member in members] for members in names])
        elif all(same_bytes(scalar.read(), found[0].read()) for scalar in found):
            joined[name] = found[0]
        else:
            return None
    return joined
