# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
# ruff: noqa: SIM300
"""The Triton kernels. Every rotation is a matrix product on the tensor cores, for a tile of vectors at once.

A float32 factor is split into a float16 and its float16 remainder, which together keep 22 bits. A Hadamard
matrix has no remainder. Eight indices fill BITS bytes, and are handled as one word, which is moved in
pieces of the type UNIT.
"""

import triton
import triton.language as tl


@triton.jit
def _halves(values):
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _rotate(high, low, matrix, columns, WIDTH: tl.constexpr, HAS_REMAINDER: tl.constexpr):
    entries = matrix + tl.arange(0, WIDTH)[:, None] * WIDTH + columns[None, :]
    leading = tl.load(entries)
    total = tl.dot(low, leading)
    if HAS_REMAINDER:
        total = tl.dot(high, tl.load(entries + WIDTH * WIDTH), total)
    return tl.dot(high, leading, total)


@triton.jit
def _index_shifts(BITS: tl.constexpr, MSB_FIRST: tl.constexpr):
    """Where a little-endian word holds its indices. With MSB_FIRST, those of each byte are in reverse."""
    return tl.arange(0, 8) * BITS ^ (8 - BITS if MSB_FIRST else 0)


@triton.jit
def _load_levels(
    records,
    present,
    levels,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    MSB_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
):
    """`[ROWS, WIDTH]` levels. Those past the dimension are arbitrary, and meet zeros in the other factor."""
    word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    size: tl.constexpr = UNIT.primitive_bitwidth // 8
    places = tl.arange(0, WIDTH // 8)[None, :] * (BITS // size)
    words = tl.zeros((ROWS, WIDTH // 8), word_type)
    units = records.to(tl.pointer_type(UNIT))[:, None]
    for unit in tl.static_range(BITS // size):
        inside = present[:, None] & (places + unit < INDEX_BYTES // size)
        words |= tl.load(units + places + unit, inside, other=0).to(word_type) << (8 * size * unit)
    shifts = _index_shifts(BITS, MSB_FIRST).to(word_type)
    indices = (words[:, :, None] >> shifts[None, None, :]).to(tl.int32) & ((1 << BITS) - 1)
    return tl.reshape(tl.load(levels + indices), (ROWS, WIDTH))


@triton.jit
def _load_norms(places, present, NORM_TYPE: tl.constexpr):
    # Byte by byte, since a record can start at any address.
    word = tl.zeros(places.shape, tl.uint32)
    for byte in tl.static_range(NORM_TYPE.primitive_bitwidth // 8):
        word |= tl.load(places + byte, present, other=0).to(tl.uint32) << (8 * byte)
    if NORM_TYPE == tl.float16:
        norms = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        norms = (word << (32 - NORM_TYPE.primitive_bitwidth)).to(tl.float32, bitcast=True)
    return norms


@triton.jit
def _store_norms(places, present, norms, NORM_TYPE: tl.constexpr):
    if NORM_TYPE == tl.float16:
        saturated = tl.where(norms > 65504.0, 65504.0, norms)
        word = saturated.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        word = norms.to(tl.uint32, bitcast=True)
        if NORM_TYPE == tl.bfloat16:
            # To the nearest bfloat16, ties to even.
            word = tl.where(norms == norms, word + 0x7FFF + ((word >> 16) & 1), word) >> 16
    for byte in tl.static_range(NORM_TYPE.primitive_bitwidth // 8):
        tl.store(places + byte, (word >> (8 * byte)).to(tl.uint8), present)


@triton.jit
def _find_cells(coordinates, edges, BITS: tl.constexpr):
    indices = tl.zeros(coordinates.shape, tl.int32)
    if BITS <= 4:
        for edge in tl.static_range((1 << BITS) - 1):
            indices = tl.where(coordinates > tl.load(edges + edge), edge + 1, indices)
    else:
        for bit in tl.static_range(BITS):
            trial = indices + (1 << (BITS - 1 - bit))
            indices = tl.where(coordinates > tl.load(edges + trial - 1), trial, indices)
    return indices


@triton.jit(do_not_specialize=["count"])
def encode_kernel(
    vectors,
    output,
    matrix,
    edges,
    count: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    MSB_FIRST: tl.constexpr,
    NORM_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_REMAINDER: tl.constexpr,
    NORM_FLOOR: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
):
    word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    channels = tl.arange(0, WIDTH)[None, :]
    inside = present[:, None] & (channels < DIM)
    values = tl.load(vectors + rows[:, None] * DIM + channels, inside, other=0).to(tl.float32)
    norms = tl.sqrt_rn(tl.sum(values * values, 1))
    records = output + rows * (INDEX_BYTES + NORM_TYPE.primitive_bitwidth // 8)
    _store_norms(records + INDEX_BYTES, present, norms, NORM_TYPE)
    high, low = _halves(values * (1 / (tl.maximum(norms, NORM_FLOOR) + NORM_OFFSET))[:, None])
    shifts = _index_shifts(BITS, MSB_FIRST).to(word_type)
    size: tl.constexpr = UNIT.primitive_bitwidth // 8
    units = records.to(tl.pointer_type(UNIT))[:, None]
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        indices = _find_cells(_rotate(high, low, matrix, columns, WIDTH, HAS_REMAINDER), edges, BITS)
        if DIM < WIDTH:
            indices = tl.where(columns[None, :] < DIM, indices, 0)
        groups = tl.reshape(indices, (ROWS, COLUMNS // 8, 8)).to(word_type)
        words = tl.sum(groups << shifts[None, None, :], 2)
        places = (start // 8 + tl.arange(0, COLUMNS // 8))[None, :] * (BITS // size)
        for unit in tl.static_range(BITS // size):
            fits = present[:, None] & (places + unit < INDEX_BYTES // size)
            tl.store(units + places + unit, (words >> (8 * size * unit)).to(UNIT), fits)


@triton.jit(do_not_specialize=["count", "stride"], do_not_specialize_on_alignment=["packed"])
def decode_kernel(
    packed,
    output,
    matrix,
    levels,
    count: tl.int64,
    stride,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    MSB_FIRST: tl.constexpr,
    NORM_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_REMAINDER: tl.constexpr,
    GAIN: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    records = packed + rows * stride
    high, low = _halves(
        _load_levels(records, present, levels, WIDTH, BITS, INDEX_BYTES, MSB_FIRST, ROWS, UNIT)
    )
    norms = _load_norms(records + INDEX_BYTES, present, NORM_TYPE) * GAIN
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = _rotate(high, low, matrix, columns, WIDTH, HAS_REMAINDER) * norms[:, None]
        inside = present[:, None] & (columns[None, :] < DIM)
        tl.store(output + rows[:, None] * DIM + columns[None, :], values, inside)


@triton.jit(do_not_specialize=["count"])
def rotate_kernel(
    vectors,
    output,
    matrix,
    count: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_REMAINDER: tl.constexpr,
    GAIN: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    values = tl.load(vectors + rows * DIM + channels, (rows < count) & (channels < DIM), other=0).to(
        tl.float32
    )
    # A query can have any magnitude, and float16 cannot.
    peaks = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None]
    high, low = _halves(values * (1 / peaks))
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        rotated = _rotate(high, low, matrix, columns, WIDTH, HAS_REMAINDER) * (peaks * GAIN)
        tl.store(output + rows * DIM + columns[None, :], rotated, (rows < count) & (columns[None, :] < DIM))


@triton.jit(
    do_not_specialize=["query_count", "tokens", "head_stride", "stride"],
    do_not_specialize_on_alignment=["packed"],
)
def scores_kernel(
    rotated,
    packed,
    output,
    levels,
    query_count,
    tokens,
    head_stride: tl.int64,
    stride,
    scale,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    MSB_FIRST: tl.constexpr,
    NORM_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """A tile of keys is unpacked once, for all the queries that share its head."""
    tiles = tl.cdiv(tokens, ROWS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    present = rows < tokens
    records = packed + head * head_stride + rows.to(tl.int64) * stride
    keys = _load_levels(records, present, levels, WIDTH, BITS, INDEX_BYTES, MSB_FIRST, ROWS, UNIT)
    norms = _load_norms(records + INDEX_BYTES, present, NORM_TYPE) * scale
    channels = tl.arange(0, WIDTH)
    if QUERIES == 1:
        for query in range(query_count):
            row = head * query_count + query
            values = tl.load(rotated + row * DIM + channels, channels < DIM, other=0)
            tl.store(output + row * tokens + rows, tl.sum(keys * values[None, :], 1) * norms, present)
    else:
        high, low = _halves(keys)
        for start in range(0, query_count, QUERIES):
            queries = start + tl.arange(0, QUERIES)
            wanted = (queries < query_count)[None, :]
            places = (head * query_count + queries)[None, :]
            inside = wanted & (channels[:, None] < DIM)
            tile = tl.load(rotated + places * DIM + channels[:, None], inside, other=0)
            peaks = tl.maximum(tl.max(tl.abs(tile), 0), 1e-30)[None, :]
            leading, remainder = _halves(tile * (1 / peaks))
            total = tl.dot(high, leading, tl.dot(high, remainder, tl.dot(low, leading)))
            scores = total * norms[:, None] * peaks
            tl.store(output + places * tokens + rows[:, None], scores, present[:, None] & wanted)
