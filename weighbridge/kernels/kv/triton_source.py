# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels. Every rotation is a matrix product on the tensor cores, for a tile of vectors at once.

A float32 factor is split into a float16 and its float16 remainder, which together keep 22 bits. A Hadamard
matrix has no remainder. Eight indices fill BITS bytes, and are handled as one word.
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
def _places(order, COUNT: tl.constexpr, MSB_FIRST: tl.constexpr):
    return COUNT - 1 - order if MSB_FIRST else order


@triton.jit
def _load_levels(records, present, levels, CODE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """`[ROWS, WIDTH]` levels. Those past the dimension are arbitrary, and meet zeros in the other factor."""
    BITS: tl.constexpr = CODE.bits
    word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    first_bytes = tl.arange(0, WIDTH // 8)[None, :] * BITS
    words = tl.zeros((ROWS, WIDTH // 8), word_type)
    for byte in tl.static_range(BITS):
        inside = present[:, None] & (first_bytes + byte < CODE.index_bytes)
        loaded = tl.load(records[:, None] + first_bytes + byte, inside, other=0)
        words |= loaded.to(word_type) << (8 * (BITS - 1 - byte if CODE.msb_first else byte))
    shifts = (BITS * _places(tl.arange(0, 8), 8, CODE.msb_first)).to(word_type)
    indices = (words[:, :, None] >> shifts[None, None, :]).to(tl.int32) & ((1 << BITS) - 1)
    return tl.reshape(tl.load(levels + indices), (ROWS, WIDTH))


@triton.jit
def _load_norms(records, present, CODE: tl.constexpr):
    # Byte by byte, since a record can start at any address.
    word = tl.zeros(records.shape, tl.uint32)
    for byte in tl.static_range(CODE.norm_bytes):
        word |= tl.load(records + CODE.index_bytes + byte, present, other=0).to(tl.uint32) << (8 * byte)
    if CODE.norm_is_half:
        norms = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        norms = (word << (32 - 8 * CODE.norm_bytes)).to(tl.float32, bitcast=True)
    return norms


@triton.jit
def _store_norms(records, present, norms, CODE: tl.constexpr):
    if CODE.norm_is_half:
        saturated = tl.where(norms > 65504.0, 65504.0, norms)
        word = saturated.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        word = norms.to(tl.uint32, bitcast=True)
        if CODE.norm_bytes == 2:
            # To the nearest bfloat16, ties to even.
            word = tl.where(norms == norms, word + 0x7FFF + ((word >> 16) & 1), word) >> 16
    for byte in tl.static_range(CODE.norm_bytes):
        tl.store(records + CODE.index_bytes + byte, (word >> (8 * byte)).to(tl.uint8), present)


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
    vectors, output, matrix, edges, count, CODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    BITS: tl.constexpr = CODE.bits
    WIDTH: tl.constexpr = CODE.width
    word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    channels = tl.arange(0, WIDTH)[None, :]
    inside = present[:, None] & (channels < CODE.dim)
    values = tl.load(vectors + rows[:, None] * CODE.dim + channels, inside, other=0).to(tl.float32)
    norms = tl.sqrt_rn(tl.sum(values * values, 1))
    records = output + rows * (CODE.index_bytes + CODE.norm_bytes)
    _store_norms(records, present, norms, CODE)
    high, low = _halves(values * (1 / (tl.maximum(norms, CODE.norm_floor) + CODE.norm_offset))[:, None])
    shifts = (BITS * _places(tl.arange(0, 8), 8, CODE.msb_first)).to(word_type)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        indices = _find_cells(_rotate(high, low, matrix, columns, WIDTH, CODE.has_remainder), edges, BITS)
        if CODE.dim < WIDTH:
            indices = tl.where(columns[None, :] < CODE.dim, indices, 0)
        groups = tl.reshape(indices, (ROWS, COLUMNS // 8, 8)).to(word_type)
        words = tl.sum(groups << shifts[None, None, :], 2)
        first_bytes = (start // 8 + tl.arange(0, COLUMNS // 8))[None, :] * BITS
        for byte in tl.static_range(BITS):
            packed = (words >> (8 * (BITS - 1 - byte if CODE.msb_first else byte))).to(tl.uint8)
            fits = present[:, None] & (first_bytes + byte < CODE.index_bytes)
            tl.store(records[:, None] + first_bytes + byte, packed, fits)


@triton.jit(do_not_specialize=["count", "stride"], do_not_specialize_on_alignment=["packed"])
def decode_kernel(
    packed,
    output,
    matrix,
    levels,
    count,
    stride,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    WIDTH: tl.constexpr = CODE.width
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    records = packed + rows * stride
    high, low = _halves(_load_levels(records, present, levels, CODE, ROWS, WIDTH))
    norms = _load_norms(records, present, CODE) * CODE.decode_gain
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = _rotate(high, low, matrix, columns, WIDTH, CODE.has_remainder) * norms[:, None]
        inside = present[:, None] & (columns[None, :] < CODE.dim)
        tl.store(output + rows[:, None] * CODE.dim + columns[None, :], values, inside)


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
    head_stride,
    stride,
    scale,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """A tile of keys is unpacked once, for all the queries that share its head."""
    WIDTH: tl.constexpr = CODE.width
    tiles = tl.cdiv(tokens, ROWS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    present = rows < tokens
    records = packed + head * head_stride + rows.to(tl.int64) * stride
    keys = _load_levels(records, present, levels, CODE, ROWS, WIDTH)
    norms = _load_norms(records, present, CODE) * scale
    channels = tl.arange(0, WIDTH)
    if QUERIES == 1:
        for query in range(query_count):
            row = head * query_count + query
            values = tl.load(rotated + row * CODE.dim + channels, channels < CODE.dim, other=0)
            tl.store(output + row * tokens + rows, tl.sum(keys * values[None, :], 1) * norms, present)
    else:
        high, low = _halves(keys)
        for start in range(0, query_count, QUERIES):
            queries = start + tl.arange(0, QUERIES)
            wanted = (queries < query_count)[None, :]
            places = (head * query_count + queries)[None, :]
            inside = wanted & (channels[:, None] < CODE.dim)
            tile = tl.load(rotated + places * CODE.dim + channels[:, None], inside, other=0)
            # A query can have any magnitude, and float16 cannot.
            peaks = tl.maximum(tl.max(tl.abs(tile), 0), 1e-30)[None, :]
            leading, remainder = _halves(tile * (1 / peaks))
            total = tl.dot(high, leading, tl.dot(high, remainder, tl.dot(low, leading)))
            scores = total * norms[:, None] * peaks
            tl.store(output + places * tokens + rows[:, None], scores, present[:, None] & wanted)
