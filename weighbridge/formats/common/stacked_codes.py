"""Reading quantized experts that are stored with a leading axis of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import EXPERT_MEMBER, expert_module
from weighbridge.formats.common.reading import EXPORT_AGAIN, Reader
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.scheme import WHOLE
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import as_stream
from weighbridge.kernels.scales import spread_cells

Parts = dict[str, Tensor]


def unstack_modules(reader: Reader, codes_of: Callable[[Parts], Tensor | None]) -> None:
    """Stacks that are modules, such as `experts.gate_up_proj.weight_packed` and `.weight_scale`.

    Each member was quantized alone, and then every part of it was joined to its siblings' along the rows.
    """
    layout = expert_layout(reader.source.config)
    for name, parts in list(reader.modules.items()):
        codes = codes_of(parts)
        if codes is None or len(codes.shape) != 3 or codes.size == 0:
            continue
        parent, _, leaf = name.rpartition(".")
        block, stack = layout.locate(name, by_module=True) or _on_its_own(parent, leaf)
        # A stack that keeps the dense tensor's name may or may not have kept its orientation.
        if stack.interleaved or (stack.transposed and stack.name.endswith(".weight")):
            raise UnsupportedError(
                f"{codes.file}: {name}: this family's stacks are interleaved or transposed, and "
                f"{reader.format_name} does not record whether these are. Export the experts one by one."
            )
        stack = replace(stack, transposed=False)
        del reader.modules[name]
        reader.record_stack(block, stack)
        for expert in range(codes.shape[0]):
            own = {part: _share(stack, tensor, expert, codes.shape[0]) for part, tensor in parts.items()}
            for place, member in enumerate(stack.members):
                cut = {
                    part: tensor if tensor.row_count % len(stack.members) else stack.member(tensor, place)
                    for part, tensor in own.items()
                }
                shared = {part: tensor for part, tensor in parts.items() if own[part] is tensor}
                _add(reader, expert_module(block, expert, member), name, cut | shared)


def unstack_parameters(reader: Reader, codes_part: str = "weight") -> None:
    """Stacks that are bare parameters, such as `experts.gate_up_proj` and `.gate_up_proj_weight_scale`.

    An expert's members were quantized as one matrix, so each is read as that, and then cut out of it.
    What follows the underscore becomes the name of the part, and the bare tensor is `weight`. It is oriented
    as the dense one is. Codes under any other `codes_part` are `[experts, out, in]`.
    """
    layout = expert_layout(reader.source.config)
    ending = "" if codes_part == "weight" else f"_{codes_part}"
    for name, codes in reader.source.tensors.items():
        if len(codes.shape) < 3 or codes.dtype in DENSE_FLOATS or not codes.size or not name.endswith(ending):
            continue
        parent, _, leaf = name.removesuffix(ending).rpartition(".")
        located = layout.locate(f"{parent}.{leaf}") if leaf != "weight" else None
        if located is None:
            continue
        if not layout.is_known:
            raise UnsupportedError(
                f"{codes.file}: {name}: the experts are stacked, and their order and orientation are not "
                f"known for the model type {reader.source.config.get('model_type')!r}"
            )
        block, stack = located
        shapes = {s: t.shape for s in layout.loaded if (t := reader.source.tensors.get(f"{block}.{s.name}"))}
        stack = layout.oriented(stack, shapes.get)
        reader.record_stack(block, stack)
        siblings = reader.modules[parent]
        parts = {
            part.removeprefix(leaf)[1:] or "weight": siblings.pop(part)
            for part in list(siblings)
            if part == leaf or part.startswith(f"{leaf}_")
        }
        stored = replace(stack, transposed=stack.transposed and not ending)
        for expert in range(codes.shape[0]):
            own = {part: _share(stored, tensor, expert, codes.shape[0]) for part, tensor in parts.items()}
            for place, member in enumerate(stack.members):
                module = expert_module(block, expert, member)
                bias = {"bias": stack.member(own["bias"], place)} if "bias" in own else {}
                _add(reader, module, f"{parent}.{leaf}", own | bias)
                if len(stack.members) > 1:
                    reader.cuts[module] = partial(member_of, stack=stack, place=place)


def member_of(fused: Weight, stack: Stack, place: int) -> Weight:
    """One member's rows of a quantized matrix, with the same codes and values."""
    scheme, codes = fused.scheme, fused.codes
    rows, spare = divmod(fused.shape[0], len(stack.members))
    if spare:
        message = f"the rows cannot be divided among {' and '.join(stack.members)}"
        raise damaged("tensor-shape", message, file=codes.tensor.file, tensor=fused.name, fix=EXPORT_AGAIN)
    # Where a block holds rows of both members, each row gets a copy of its scale.
    if scheme.cell_rows > 1 and (stack.interleaved or rows % scheme.cell_rows):
        scheme = replace(scheme, cell_rows=1)

    def own(cells: Tensor) -> Tensor:
        if scheme.cell_rows == WHOLE:
            return cells
        return stack.member(spread_cells(cells, fused.scheme, scheme, fused.shape), place)

    factor = fused.global_scale
    if factor is not None and scheme.global_scale == "row":
        factor = replace(factor, values=stack.member(factor.values, place))
    stream = stack.member(as_stream(codes, "U8", codes.stream_bytes), place)
    return replace(
        fused,
        shape=(rows, fused.shape[1]),
        scheme=scheme,
        codes=Codes(stream, Packing.STREAM, codes.bits, rows, codes.columns),
        scales=own(fused.scales),
        zeros=fused.zeros and own(fused.zeros),
        centers=fused.centers and own(fused.centers),
        global_scale=factor,
        residual=fused.residual and (stack.member(fused.residual[0], place), fused.residual[1]),
    )


def with_members_apart(checkpoint: Checkpoint) -> Checkpoint:
    """Where an expert's members are one module, as in `experts.3.gate_up_proj`, a module for each."""
    layout = expert_layout(checkpoint.config)
    stacks = {s.module.rpartition(".")[2]: s for s in (*layout.loaded, *layout.saved) if len(s.members) > 1}
    weights, tensors = dict(checkpoint.weights), dict(checkpoint.tensors)
    for name in (*weights, *tensors):
        match = EXPERT_MEMBER.fullmatch(name) if ".experts." in name else None
        if match is None or (stack := stacks.get(match[3])) is None:
            continue
        fused, bias_name = weights.get(name) or tensors[name], f"{name.removesuffix('.weight')}.bias"
        modules = [expert_module(match[1], int(match[2]), member) for member in stack.members]
        is_taken = any(module in weights or f"{module}.weight" in tensors for module in modules)
        is_mixed = isinstance(fused, Weight) and fused.output_transform is not None
        if is_taken or is_mixed or len(fused.shape) != 2 or fused.shape[0] % len(modules):
            continue
        bias = tensors.pop(bias_name, None)
        for place, module in enumerate(modules):
            if isinstance(fused, Weight):
                weights[module] = replace(member_of(fused, stack, place), name=module)
            else:
                tensors[f"{module}.weight"] = stack.member(fused, place)
            if bias is not None:
                tensors[f"{module}.bias"] = stack.member(bias, place)
        del (weights if isinstance(fused, Weight) else tensors)[name]
    return replace(checkpoint, weights=weights, tensors=tensors)


def _on_its_own(parent: str, leaf: str) -> tuple[str, Stack]:
    """A stack that the family does not list: each expert's matrix is kept whole."""
    block, _, last = parent.rpartition(".")
    if last == "experts":
        return block, Stack(f"experts.{leaf}", (leaf,))
    return parent, Stack(f"{leaf}.weight", (leaf,))


def _share(stack: Stack, tensor: Tensor, expert: int, experts: int) -> Tensor:
    """A tensor without an axis of experts serves them all."""
    if not tensor.shape or tensor.shape[0] != experts:
        return tensor
    # A column of scales, one for each output, is stored that way beside transposed codes too.
    is_column = len(tensor.shape) == 3 and tensor.shape[2] == 1
    own = (replace(stack, transposed=False) if is_column else stack).expert(tensor, expert)
    return own if own.shape else own.reshape(1)


def _add(reader: Reader, module: str, stacked_as: str, parts: Parts) -> None:
    if reader.modules.get(module):
        message = "the expert is stored both stacked and on its own"
        file = next(iter(parts.values())).file
        raise damaged("tensor-duplicated", message, file=file, tensor=module, fix=EXPORT_AGAIN)
    reader.stacked_as[module], reader.modules[module] = stacked_as, parts
