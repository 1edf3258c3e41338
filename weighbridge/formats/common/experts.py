"""A checkpoint's dense experts, as one module for each matrix or as the stacks that its family stores."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from weighbridge.families import Role, family_of
from weighbridge.families.experts import ExpertLayout, expert_layout, is_built_split
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor

_NUMBER = re.compile(r"\d+")
EXPERT_MEMBER = re.compile(r"(.+)\.experts\.(\d{1,9})\.(\w+)(?:\.weight)?")


@dataclass(frozen=True, slots=True)
class DenseStack:
    tensor_name: str
    block: str
    stack: Stack
    shape: tuple[int, ...]

    @property
    def member_shape(self) -> tuple[int, int]:
        outputs, inputs = self.shape[:0:-1] if self.stack.transposed else self.shape[1:]
        return outputs // len(self.stack.members), inputs

    def modules(self) -> Iterator[tuple[str, int, int]]:
        """Each matrix in the stack: its module once split, its expert, and its place among the members."""
        for expert in range(self.shape[0]):
            for place, member in enumerate(self.stack.members):
                yield expert_module(self.block, expert, member), expert, place


def expert_module(block: str, expert: int, member: str) -> str:
    return f"{block}.experts.{expert}.{member}"


def dense_stacks(checkpoint: Checkpoint) -> list[DenseStack]:
    """The stacks among the plain tensors. For an unknown family, their layout is only assumed."""
    layout, tensors, found = expert_layout(checkpoint.config), checkpoint.tensors, []
    for name, tensor in tensors.items():
        if len(tensor.shape) == 3 and tensor.size and tensor.dtype in DENSE_FLOATS:
            block, stack = layout.locate(name) or ("", None)
            if stack is not None:
                stack = _oriented(checkpoint, layout, block, stack)
                if tensor.shape[2 if stack.transposed else 1] % len(stack.members) == 0:
                    found.append(DenseStack(name, block, stack, tensor.shape))
    return found


def bias_of(checkpoint: Checkpoint, dense: DenseStack) -> Tensor | None:
    """The biases of a stack's experts, if they are stacked to match."""
    experts, *sides = dense.shape
    bias = checkpoint.tensors.get(f"{dense.block}.{dense.stack.bias}")
    return bias if bias and bias.shape == (experts, sides[dense.stack.transposed]) else None


def split_stacks(checkpoint: Checkpoint, stacks: Collection[DenseStack]) -> Checkpoint:
    """The same model, with one `[out, in]` matrix for each expert and member of these stacks."""
    if not stacks:
        return checkpoint
    tensors, recorded = dict(checkpoint.tensors), dict(checkpoint.stacks)
    for dense in stacks:
        stack, experts = dense.stack, dense.shape[0]
        modules = list(dense.modules())
        if any(module in checkpoint.weights or f"{module}.weight" in tensors for module, _, _ in modules):
            continue  # stored both ways, and neither copy may hide the other
        parts = {"weight": tensors.pop(dense.tensor_name)}
        if bias_of(checkpoint, dense):
            parts["bias"] = tensors.pop(f"{dense.block}.{stack.bias}")
        for part, stacked in parts.items():
            fused = [stack.expert(stacked, expert) for expert in range(experts)]
            tensors |= {f"{module}.{part}": stack.member(fused[e], place) for module, e, place in modules}
        recorded[dense.block] = (*recorded.get(dense.block, ()), stack)
    return replace(checkpoint, tensors=tensors, stacks=recorded)


def split_blocks(checkpoint: Checkpoint) -> dict[str, int]:
    """The blocks that have a module for each expert, and how many experts."""
    counts: dict[str, int] = defaultdict(int)
    for name in (*checkpoint.weights, *checkpoint.tensors):
        if ".experts." in name and (match := EXPERT_MEMBER.fullmatch(name)):
            counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    return dict(counts)


def split_like(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """With those stacks split whose matrices `other` stores in another way."""
    own = dense_stacks(checkpoint)
    if not own:
        return checkpoint
    # Two spellings of a block's name have the same numbers in them.
    unlike = {tuple(_NUMBER.findall(block)) for block in split_blocks(other)}
    theirs = set(dense_stacks(other))
    unlike |= {tuple(_NUMBER.findall(dense.block)) for dense in theirs - set(own)}
    return split_stacks(
        checkpoint, [s for s in own if s not in theirs and tuple(_NUMBER.findall(s.block)) in unlike]
    )


def restacked(checkpoint: Checkpoint) -> Checkpoint:
    """With dense experts stacked as the family stores them. transformers loads no other form of those."""
    if is_built_split(checkpoint.config, checkpoint.format):
        return split_stacks(checkpoint, dense_stacks(checkpoint))
    layout = expert_layout(checkpoint.config)
    if not layout.saved and (layout.is_known or not checkpoint.stacks):
        return checkpoint
    tensors = dict(checkpoint.tensors)
    # Half a bank would be neither form, and of Qwen3-VL one stack alone does not show its orientation.
    quantized = {match[1] for name in checkpoint.weights if (match := EXPERT_MEMBER.fullmatch(name))}
    for block, experts in split_blocks(checkpoint).items():
        for stack in () if block in quantized else _stacks_to_write(checkpoint, layout, block):
            _restack(tensors, block, experts, stack)
    return replace(checkpoint, tensors=tensors)


def _oriented(checkpoint: Checkpoint, layout: ExpertLayout, block: str, stack: Stack) -> Stack:
    def shape_of(sibling: Stack) -> tuple[int, ...] | None:
        name = f"{block}.{sibling.name}"
        tensor = checkpoint.tensors.get(name) or checkpoint.tensors.get(f"{name}.weight")
        return tensor.shape if tensor else None

    if layout.either_way and (siblings := checkpoint.stacks.get(block)):
        return replace(stack, transposed=siblings[0].transposed)
    return layout.oriented(stack, shape_of)


def _stacks_to_write(checkpoint: Checkpoint, layout: ExpertLayout, block: str) -> tuple[Stack, ...]:
    came_from = checkpoint.stacks.get(block, ())
    if not layout.is_known:
        return came_from
    if not layout.either_way:
        # A block that has the name which it has in memory is only found with the stacks that it has there.
        family = family_of(checkpoint.config)
        for stacks in (layout.saved, layout.loaded):
            parts = (family.part(f"{block}.{stack.module}") for stack in stacks)
            if all(part and part.role is Role.EXPERT for part in parts):
                return stacks
        return layout.saved
    down = checkpoint.tensors.get(f"{expert_module(block, 0, layout.members[-1])}.weight")
    # vLLM reads only the transposed form. transformers reads both, but takes a square stack as it is.
    is_square = down is not None and down.shape[0] in (down.shape[-1], 2 * down.shape[-1])
    is_transposed = came_from[0].transposed if came_from else not is_square
    return tuple(replace(stack, transposed=is_transposed) for stack in layout.saved)


def _restack(tensors: dict[str, Tensor], block: str, experts: int, stack: Stack) -> None:
    """Leaves what is incomplete or uneven as it is, for the audit to name."""
    if experts > len(tensors) or f"{block}.{stack.name}" in tensors:
        return
    # Some exports keep an expert's members fused, in the stack's own order of rows.
    fused = replace(stack, members=(stack.module.rpartition(".")[2],), interleaved=False)
    for form in (stack, fused):
        joined = {}
        for part, stacked_name in (("weight", stack.name), ("bias", stack.bias)):
            names = [[f"{expert_module(block, e, m)}.{part}" for m in form.members] for e in range(experts)]
            found = [tensors.get(name) for members in names for name in members]
            kinds = {tensor and (tensor.dtype, tensor.shape) for tensor in found}
            if not stacked_name or len(kinds) > 1 or found[0] is None or not found[0].size:
                break
            joined[f"{block}.{stacked_name}"] = form.join([[tensors.pop(n) for n in own] for own in names])
        tensors |= joined
        if joined:
            return
