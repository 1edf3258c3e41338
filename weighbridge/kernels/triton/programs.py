"""The Triton programs: dequantize, and the fused product with the steps before and after it."""

import triton.language as tl

from weighbridge.kernels.triton.tile import decode, jit, load_fields, round_to


@jit
def dequantize_program(
    stream: tl.tensor,
    parameters: tl.tensor,
    wanted_rows: tl.tensor,
    target: tl.tensor,
    count: int,
    form: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    across: tl.constexpr = (form.columns + width - 1) // width
    places = tl.program_id(0) // across * height + tl.arange(0, height)
    first = tl.program_id(0) % across * width
    rows = tl.minimum(places, count - 1)
    if wanted_rows is not None:
        rows = tl.load(wanted_rows + rows)
    span: tl.constexpr = width // form.codes_per_field
    fields = (tl.program_id(0) % across * span + tl.arange(0, span))[None, :, None]
    rows, place = rows[:, None, None], tl.arange(0, form.codes_per_field)[None, None, :]
    loaded = load_fields(stream, rows, fields, form, form.columns % width == 0)
    values = tl.reshape(decode(loaded, place, rows, fields, first, parameters, form, width), (height, width))
    columns = first + tl.arange(0, width)[None, :]
    tl.store(
        target + places.to(tl.int64)[:, None] * form.columns + columns,
        round_to(values, target.dtype.element_ty, form),
        (places < count)[:, None] & (columns < form.columns),
    )


@jit
def regroup_program(
    inputs: tl.tensor, target: tl.tensor, row_fields: tl.constexpr, form: tl.constexpr, span: tl.constexpr
) -> None:
    """Lays activations out as `product_program` reads them."""
    token = tl.program_id(0).to(tl.int64)
    fields = tl.program_id(1) * span + tl.arange(0, span)[:, None]
    place = tl.arange(0, form.codes_per_field)[None, :]
    columns = fields * form.codes_per_field + place
    values = tl.load(inputs + token * form.columns + columns, columns < form.columns, other=0.0)
    tl.store(
        target + (token * form.codes_per_field + place) * row_fields + fields, values, fields < row_fields
    )


@jit
def product_program(
    stream: tl.tensor,
    parameters: tl.tensor,
    inputs: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    token_count: int,
    row_count: int,
    form: tl.constexpr,
    batch: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    steps: tl.constexpr,
) -> None:
    """`target[part]` gets the product over that part's `steps` tiles of columns.

    Q is the left operand: that is the one which tensor cores take from registers, and it lets few tokens
    fill the short side of the instruction. The codes at one place in each field form one operand, so no
    code moves between threads; `inputs` is `[token, place, field]` to match, padded to whole tiles.
    """
    batches = tl.cdiv(token_count, batch)
    tokens = tl.program_id(0) % batches * batch + tl.arange(0, batch)
    places = tl.program_id(0) // batches * height + tl.arange(0, height)
    part = tl.program_id(1)
    rows = tl.minimum(places, row_count - 1)
    span: tl.constexpr = width // form.codes_per_field
    row_fields: tl.constexpr = (form.columns + width - 1) // width * span
    reading = inputs + tl.minimum(tokens, token_count - 1).to(tl.int64) * (row_fields * form.codes_per_field)
    total = tl.zeros((height, batch), tl.float32)
    for step in range(steps):
        tile = part * steps + step
        fields = tile * span + tl.arange(0, span)
        loaded = load_fields(stream, rows[:, None], fields[None, :], form, form.columns % width == 0)
        for place in tl.static_range(tl.constexpr(form.codes_per_field)):
            activations = tl.load(reading[None, :] + place * row_fields + fields[:, None])
            weights = decode(
                loaded, place, rows[:, None], fields[None, :], tile * width, parameters, form, width
            )
            weights = round_to(weights, inputs.dtype.element_ty, form)
            if form.interpreted:
                weights, activations = weights.to(tl.float32), activations.to(tl.float32)
            total = tl.dot(weights, activations, total, input_precision="ieee")
    if bias is not None:
        total += tl.where(part == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    tl.store(
        target + (part * token_count + tokens).to(tl.int64)[None, :] * row_count + places[:, None],
        round_to(total, target.dtype.element_ty, form),
        (places < row_count)[:, None] & (tokens < token_count)[None, :],
    )


@jit
def sum_program(
    partial: tl.tensor,
    target: tl.tensor,
    size: int,
    form: tl.constexpr,
    parts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Adds the parts in a fixed order, so that results repeat to the bit, which atomic additions do not."""
    places = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for part in tl.static_range(parts):
        total += tl.load(partial + part * size + places, places < size, other=0.0)
    tl.store(target + places, round_to(total, target.dtype.element_ty, form), places < size)
