"""Eight-lane vectors for Numba, as portable LLVM code.

LLVM does not vectorise loops over packed bit fields or short groups by itself. Kernels use these vectors
with ordinary operators; a scalar operand is copied to all lanes. Integer lanes are unsigned. Addresses are
integers, taken from arrays that the caller keeps alive. What takes a vector also takes the sixteen lanes of
`strips`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from weighbridge.kernels.cpu.jit import Kernel

LANES, WIDE_LANES = 8, 16
Vector = Any

_I32 = ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any, count: int = LANES) -> None:
        super().__init__(f"{lane}x{count}")
        self.lane, self.count = lane, count
        llvm_lane = {types.float32: ir.FloatType(), types.uint32: _I32, types.boolean: ir.IntType(1)}[lane]
        self.llvm = ir.VectorType(llvm_lane, count)

    def __reduce__(self) -> Any:
        return _VectorType, (self.lane, self.count)


def _model(manager: Any, vector: _VectorType) -> Any:
    return models.PrimitiveModel(manager, vector, vector.llvm)


register_model(_VectorType)(_model)
_FLOATS, _WORDS = _VectorType(types.float32), _VectorType(types.uint32)


def _intrinsic(definition: Callable[..., Any]) -> Kernel:
    compiled: Kernel = intrinsic(definition)
    return compiled


def _lanes(indices: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(indices)), indices)


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: _VectorType) -> Any:
    if given == vector:
        return value
    lane = context.cast(builder, value, given, vector.lane)
    single = builder.insert_element(ir.Constant(vector.llvm, None), lane, _I32(0))
    return builder.shuffle_vector(single, single, _lanes([0] * vector.count))


def _load(builder: Any, address: Any, llvm_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _define_operator(
    operation: Any, on_floats: str | None, on_words: str | None, compares: bool = False
) -> None:
    def apply(typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, _VectorType) else right
        name = on_floats if vector.lane == types.float32 else on_words

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                _spread(context, builder, *pair, vector) for pair in zip(values, (left, right), strict=True)
            ]
            if not compares:
                return getattr(builder, str(name))(*operands)
            if vector.lane != types.float32:
                # Kernels compare only words below 2**31, and signed comparisons are the ones AVX2 has.
                return builder.icmp_signed(name, *operands)
            return (builder.fcmp_unordered if name == "!=" else builder.fcmp_ordered)(name, *operands)

        return (_VectorType(types.boolean, vector.count) if compares else vector)(left, right), generate

    compiled = _intrinsic(apply)

    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, _VectorType) or isinstance(right, _VectorType):
            return lambda left, right: compiled(left, right)
        return None

    overload(operation, strict=False)(choose)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.xor, None, "xor")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "lshr")
for _operation, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "=="), (operator.ne, "!=")):
    _define_operator(_operation, _symbol, _symbol, compares=True)


def _conversion(source_lane: Any, target_lane: Any, instruction: str, count: int = LANES) -> Kernel:
    """A scalar becomes `count` lanes."""

    def convert(typing: Any, value: Any) -> Any:
        lanes = value.count if isinstance(value, _VectorType) else count
        source, target = _VectorType(source_lane, lanes), _VectorType(target_lane, lanes)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(
                _spread(context, builder, values[0], value, source), target.llvm
            )

        return target(value), generate

    return _intrinsic(convert)


floats, wide_floats = (_conversion(types.float32, types.float32, "bitcast", n) for n in (LANES, WIDE_LANES))
words, wide_words = (_conversion(types.uint32, types.uint32, "bitcast", n) for n in (LANES, WIDE_LANES))
bits_of = _conversion(types.float32, types.uint32, "bitcast")
from_bits = _conversion(types.uint32, types.float32, "bitcast")
to_floats = _conversion(types.uint32, types.float32, "sitofp")
to_words = _conversion(types.float32, types.uint32, "fptosi")


@_intrinsic
def like(typing: Any, vector: Any, scalar: Any) -> Any:
    """A vector of the other's type, with the scalar in all lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _spread(context, builder, values[1], scalar, vector)

    return vector(vector, scalar), generate


def _loader(vector: _VectorType, stored: Any) -> Kernel:
    def load(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = _load(builder, values[0], ir.VectorType(stored, vector.count))
            return value if value.type == vector.llvm else builder.zext(value, vector.llvm)

        return vector(types.int64), generate

    return _intrinsic(load)


def _storer(lane_type: Any, stored: Any) -> Kernel:
    def store(typing: Any, address: Any, value: Any) -> Any:
        vector = _VectorType(lane_type, value.count)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            narrow = ir.VectorType(stored, vector.count)
            _store(
                builder, values[0], values[1] if narrow == vector.llvm else builder.trunc(values[1], narrow)
            )
            return context.get_dummy_value()

        return types.none(types.int64, vector), generate

    return _intrinsic(store)


load_floats, store_floats = _loader(_FLOATS, ir.FloatType()), _storer(types.float32, ir.FloatType())
load_words, store_words = _loader(_WORDS, _I32), _storer(types.uint32, _I32)
load_halves, store_halves = _loader(_WORDS, ir.IntType(16)), _storer(types.uint32, ir.IntType(16))
load_bytes, store_bytes = _loader(_WORDS, ir.IntType(8)), _storer(types.uint32, ir.IntType(8))
load_wide_floats = _loader(_VectorType(types.float32, WIDE_LANES), ir.FloatType())
load_wide_words = _loader(_VectorType(types.uint32, WIDE_LANES), _I32)


@_intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, ir.IntType(64))

    return types.int64(array), generate


@_intrinsic
def select(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, _VectorType) else otherwise

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], (chosen, otherwise), strict=True)
        return builder.select(values[0], *(_spread(context, builder, *pair, vector) for pair in pairs))

    return vector(mask, chosen, otherwise), generate


def _float_function(name: str, *operands: Any) -> Any:
    vector = next((each for each in operands if isinstance(each, _VectorType)), _FLOATS)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(vector.llvm, [vector.llvm] * len(operands))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vector.count}f32")
        pairs = zip(values, operands, strict=True)
        return builder.call(function, [_spread(context, builder, *pair, vector) for pair in pairs])

    return vector(*operands), generate


@_intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    return _float_function("fmuladd", left, right, addend)


@_intrinsic
def square_root(typing: Any, squares: Any) -> Any:
    return _float_function("sqrt", squares)


@_intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.lane(vector, types.int64), generate


@_intrinsic
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices]` for a table of eight floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(_FLOATS.llvm, None)
        for index in map(_I32, range(LANES)):
            entry = builder.extract_element(values[0], builder.extract_element(values[1], index))
            result = builder.insert_element(result, entry, index)
        return result

    return _FLOATS(_FLOATS, _WORDS), generate


@_intrinsic
def load_at(typing: Any, table: Any, indices: Any) -> Any:
    """Floats of the table at an address, picked by a vector of indices."""
    vector = _VectorType(types.float32, indices.count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(64)
        result = ir.Constant(vector.llvm, None)
        for position in map(_I32, range(vector.count)):
            offset = builder.shl(builder.zext(builder.extract_element(values[1], position), wide), wide(2))
            entry = _load(builder, builder.add(values[0], offset), ir.FloatType())
            result = builder.insert_element(result, entry, position)
        return result

    return vector(types.int64, indices), generate


@_intrinsic
def gather(typing: Any, table: Any, indices: Any) -> Any:
    """Eight floats of the table at one address, picked by the eight 32-bit indices at another."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(64)
        result = ir.Constant(_FLOATS.llvm, None)
        for position in range(LANES):
            index = builder.zext(_load(builder, builder.add(values[1], wide(4 * position)), _I32), wide)
            entry = _load(builder, builder.add(values[0], builder.shl(index, wide(2))), ir.FloatType())
            result = builder.insert_element(result, entry, _I32(position))
        return result

    return _FLOATS(types.int64, types.int64), generate


@_intrinsic
def gather_pairs(typing: Any, table: Any, indices: Any) -> Any:
    """Like `gather`, from a table of pairs: the eight first floats, and the eight second ones."""
    both = types.UniTuple(_FLOATS, 2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide, halves = ir.IntType(64), []
        # In this order, the shuffles below stay inside each half of a register.
        for positions in ((0, 1, 4, 5), (2, 3, 6, 7)):
            pairs = ir.Constant(ir.VectorType(ir.DoubleType(), 4), None)
            for slot, position in enumerate(positions):
                index = builder.zext(_load(builder, builder.add(values[1], wide(4 * position)), _I32), wide)
                entry = _load(builder, builder.add(values[0], builder.shl(index, wide(3))), ir.DoubleType())
                pairs = builder.insert_element(pairs, entry, _I32(slot))
            halves.append(builder.bitcast(pairs, _FLOATS.llvm))
        firsts = (0, 2, 8, 10, 4, 6, 12, 14)
        parts = [builder.shuffle_vector(*halves, _lanes([n + side for n in firsts])) for side in (0, 1)]
        return context.make_tuple(builder, both, parts)

    return both(types.int64, types.int64), generate


def code_loader(bits: int) -> Kernel:
    """Loads the eight codes in `bits` bytes. It may read up to three bytes past them."""
    if bits == 8:
        return load_bytes
    second = 4 * bits // 8 if bits > 4 else 0

    def load(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            halves = (
                _spread(context, builder, _load(builder, address, _I32), types.uint32, _WORDS)
                for address in (values[0], builder.add(values[0], values[0].type(second)))
            )
            both = builder.shuffle_vector(*halves, _lanes([0, 1, 2, 3, 12, 13, 14, 15]))
            shifts = [index * bits - (8 * second if index >= 4 else 0) for index in range(LANES)]
            return builder.and_(builder.lshr(both, _lanes(shifts)), _lanes([(1 << bits) - 1] * LANES))

        return _WORDS(types.int64), generate

    return _intrinsic(load)


_CODE_LOADERS = tuple(code_loader(bits) for bits in range(1, 9))


def load_codes(address: int, bits: int) -> Vector:
    """For kernels only, with `bits` a compile-time constant."""
    raise TypeError("load_codes exists only inside a kernel")


def _choose_code_loader(address: Any, bits: Any) -> Any:
    if not isinstance(bits, types.IntegerLiteral):
        return None
    load = _CODE_LOADERS[bits.literal_value - 1]
    return lambda address, bits: load(address)


overload(load_codes, prefer_literal=True, strict=False, jit_options={"forceinline": True})(
    _choose_code_loader
)


@_intrinsic
def load_unsigned(typing: Any, address: Any, size: Any) -> Any:
    """The little-endian number in exactly `size` bytes, a compile-time constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(_load(builder, values[0], ir.IntType(8 * size.literal_value)), ir.IntType(64))

    return types.int64(types.int64, size), generate


@_intrinsic
def store_unsigned(typing: Any, address: Any, size: Any, value: Any) -> Any:
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _store(builder, values[0], builder.trunc(values[2], ir.IntType(8 * size.literal_value)))
        return context.get_dummy_value()

    return types.none(types.int64, size, types.int64), generate


@_intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a line in the second cache. No address is an error."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(values[0], cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)])
        return context.get_dummy_value()

    return types.none(types.int64), generate


def _transposer(count: int) -> Kernel:
    """Transposes `count` x `count` words. Strides are in bytes."""
    vector = _VectorType(types.uint32, count)

    def transpose(typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def row_address(base: Any, stride: Any, row: int) -> Any:
                return builder.add(base, builder.mul(stride, stride.type(row)))

            rows = [
                _load(builder, row_address(values[0], values[1], row), vector.llvm) for row in range(count)
            ]
            for distance in (1 << power for power in range(count.bit_length() - 1)):
                upper = [count + index - distance if index & distance else index for index in range(count)]
                lower = [count + index if index & distance else index + distance for index in range(count)]
                rows = [
                    builder.shuffle_vector(
                        rows[row & ~distance],
                        rows[row | distance],
                        _lanes(lower if row & distance else upper),
                    )
                    for row in range(count)
                ]
            for row, value in enumerate(rows):
                _store(builder, row_address(values[2], values[3], row), value)
            return context.get_dummy_value()

        return types.none(*[types.int64] * 4), generate

    return _intrinsic(transpose)


transpose_block, transpose_wide_block = _transposer(LANES), _transposer(WIDE_LANES)
