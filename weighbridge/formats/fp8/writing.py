"""The tensors of an FP8 checkpoint, in a given dialect."""

from dataclasses import replace

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import expert_module, split_blocks
from weighbridge.formats.fp8.dialect import Fp4Experts, Fp8Dialect, scale_field
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.scheme import FP4, FP8, WHOLE
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor, cast
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import as_stream


def write_tensors(checkpoint: Checkpoint, dialect: Fp8Dialect) -> dict[str, Tensor]:
    tensors, weights = dict(checkpoint.tensors), dict(checkpoint.weights)
    for block, count in split_blocks(checkpoint).items():
        stacks = {
            stack: [[expert_module(block, e, member) for member in stack.members] for e in range(count)]
            for stack in (_stacks(checkpoint, block, dialect) if count <= len(weights) else ())
        }
        if all(_can_stack(checkpoint, stack, modules) for stack, modules in stacks.items()):
            for stack, modules in stacks.items():
                experts = [[weights.pop(module) for module in members] for members in modules]
                tensors |= _stacked(f"{block}.{stack.name}", stack, experts)
    for module, weight in weights.items():
        tensors |= {f"{module}.{part}": tensor for part, tensor in _parts(weight, dialect).items()}
    if checkpoint.kv_cache is not None:
        tensors |= {name: cast(scale, "F32").reshape() for name, scale in checkpoint.kv_cache.tensors.items()}
    return tensors


def _parts(weight: Weight, dialect: Fp8Dialect) -> dict[str, Tensor]:
    scheme, codes = weight.scheme, weight.codes
    if scheme.element == FP4:
        form = dialect.fp4_experts or Fp4Experts()
        packed = as_stream(codes, form.code_dtype, codes.stream_bytes)
        return {"weight": packed, form.scale_name: weight.scales.view(form.scale_dtype)}
    scales = weight.scales.reshape() if scheme.granularity == "tensor" else _scales(weight)
    parts = {"weight": _codes(weight), getattr(dialect, scale_field(scheme)): scales}
    if weight.input_scale is not None:
        values = weight.input_scale.scale.values
        dtype = values.dtype if values.dtype in dialect.scale_dtypes else "F32"
        parts[dialect.input_scale] = cast(values, dtype).reshape()
    return parts


def _codes(weight: Weight) -> Tensor:
    return as_stream(weight.codes, "F8_E4M3", weight.codes.columns)


def _scales(weight: Weight) -> Tensor:
    return weight.scales.view("U8") if weight.scheme.is_microscaled else weight.scales


def _stacks(checkpoint: Checkpoint, block: str, dialect: Fp8Dialect) -> tuple[Stack, ...]:
    """The stacks to write a block's experts in. Empty: a module for each."""
    if dialect.experts is not None:
        return checkpoint.stacks.get(block, ()) if dialect.experts == "stacked" else ()
    layout = expert_layout(checkpoint.config)
    first = checkpoint.weights.get(expert_module(block, 0, layout.members[0]))
    is_in_blocks = first is not None and first.scheme.granularity == "block"
    # transformers reads such a family's experts only as its own stacks, and vLLM reads those with blocks.
    is_read = layout.saved == layout.loaded or all(s.name == f"{s.members[0]}.weight" for s in layout.saved)
    if not is_in_blocks or not is_read or any(stack.transposed for stack in layout.saved):
        return ()
    return tuple(replace(stack, transposed=layout.either_way) for stack in layout.saved)


def _can_stack(checkpoint: Checkpoint, stack: Stack, modules: list[list[str]]) -> bool:
    names = [module for members in modules for module in members]
    if any(module not in checkpoint.weights or f"{module}.bias" in checkpoint.tensors for module in names):
        return False
    (shape, scheme), *others = {(checkpoint.weights[m].shape, checkpoint.weights[m].scheme) for m in names}
    cuts_a_block = len(stack.members) > 1 and shape[0] % (scheme.cell_rows or 1)
    # Loaders turn the grid of scales with the codes, and not the size of a block.
    turns_a_block = stack.transposed and scheme.cell_columns not in (WHOLE, scheme.cell_rows)
    if others or scheme.element != FP8 or stack.interleaved or cuts_a_block or turns_a_block:
        return False
    # A stack has one activation scale for all members of an expert.
    inputs = ((checkpoint.weights[module].input_scale for module in members) for members in modules)
    return all(len({float(each.scale.multipliers()[0]) for each in own if each}) < 2 for own in inputs)


def _stacked(name: str, stack: Stack, experts: list[list[Weight]]) -> dict[str, Tensor]:
    granularity = experts[0][0].scheme.granularity
    # fbgemm turns the scales of gate and up with their codes, and keeps those of down as a column.
    is_column = granularity == "tensor" or (granularity == "channel" and len(stack.members) == 1)
    of_scales = replace(stack, transposed=stack.transposed and not is_column)
    scale_name = f"{name}_scale" if granularity == "channel" else f"{name}_scale_inv"
    tensors = {
        name: stack.join([list(map(_codes, members)) for members in experts]),
        scale_name: of_scales.join([list(map(_scales, members)) for members in experts]),
    }
    inputs = [[cast(each.scale.values, "F32")] for members in experts if (each := members[0].input_scale)]
    if inputs:
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        tensors[f"{stem}activation_scale"] = stack.join(inputs).reshape(len(experts))
    return tensors
