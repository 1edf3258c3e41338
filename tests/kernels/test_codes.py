import numpy as np
import pytest

from tests.support.weights import bit_stream, pack
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.reference import unpack_reference
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Codes, Packing
from weighbridge.kernels import codes as kernels
from weighbridge.kernels.fields import PackedDownColumns, pack_down_columns, pack_fields, unpack_fields

SHAPES = [(8, 5), (24, 77), (136, 264), (264, 1056)]
CASES = [
    (packing, bits)
    for packing in Packing
    for bits in (3, 4, 7, 8)
    if packing is not Packing.INTERLEAVED or bits == 4
]


def random_codes(shape, low, high):
    return np.random.default_rng(shape[1]).integers(low, high, shape)


@pytest.mark.parametrize(("packing", "bits"), CASES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_packing_reads_and_writes_the_same_codes(packing, bits, shape):
    values = random_codes(shape, 0, 2**bits)
    codes = pack(values, bits, packing)
    assert np.array_equal(unpack_reference(codes, 3, shape[0]), values[3:])
    assert np.array_equal(unpack_fields(kernels.read_stream(codes, 3, shape[0]), bits, shape[1]), values[3:])
    stream = pack(values, bits).tensor
    assert np.array_equal(kernels.as_stream(codes, "I32", stream.shape[1]).read(), stream.read())
    writers = {Packing.COLUMN_STREAM: kernels.as_column_stream, Packing.SIGNED_BYTES: kernels.as_signed_bytes}
    if bits == 4:
        writers[Packing.INTERLEAVED] = kernels.as_interleaved
    for target, write in writers.items():
        assert np.array_equal(write(codes).read(), pack(values, bits, target).tensor.read())


@pytest.mark.parametrize("shape", [(384, 256), (392, 264)])
def test_interleaved_codes_in_several_bands(shape, monkeypatch):
    monkeypatch.setattr(kernels, "_BAND_BYTES", 1)
    monkeypatch.setattr(kernels, "_ONLY_BAND_BYTES", 1)
    monkeypatch.setattr(kernels, "RUN_BYTES", 1)
    values = random_codes(shape, 0, 16)
    stream, interleaved = pack(values, 4), pack(values, 4, Packing.INTERLEAVED)
    assert np.array_equal(
        kernels.as_interleaved(stream).read_columns(1, 47), interleaved.tensor.read()[:, 1:47]
    )
    tiles = list(kernels.as_stream(interleaved, "I32", stream.tensor.shape[1]).tiles())
    assert len(tiles) > 2 and np.array_equal(np.concatenate(tiles), stream.tensor.read())


@pytest.mark.parametrize("packing", Packing)
@pytest.mark.parametrize("shape", [(392, 256), (392, 264)])
@pytest.mark.parametrize(("start", "step"), [(0, 128), (3, 50), (128, 256), (16, 8)])
def test_runs_from_any_row_hold_the_codes(packing, shape, start, step, monkeypatch):
    monkeypatch.setattr(kernels, "_BAND_BYTES", 300 * 128)
    values = random_codes(shape, 0, 16)
    for alone in (False, True):
        runs = list(kernels.stream_runs(pack(values, 4, packing), start, 391, step, alone))
        assert {len(run) for run in runs[:-1]} == {step}
        assert np.array_equal(unpack_fields(np.concatenate(runs), 4, shape[1]), values[start:391])


@pytest.mark.parametrize(("wide", "slim"), [(4, 2), (4, 3), (8, 1), (8, 7), (5, 3), (4, 4), (8, 4)])
@pytest.mark.parametrize("shape", [(5, 13), (200, 256)])
def test_narrowing_and_widening_keep_every_code(wide, slim, shape):
    offset = 2 ** (wide - 1) - 2 ** (slim - 1)
    values = random_codes(shape, 0, 2**slim)
    narrowed = kernels.recoded(pack(values + offset, wide), slim, -offset)
    assert np.array_equal(unpack_reference(narrowed, 0, shape[0]), values)
    widened = kernels.recoded(pack(values, slim), wide, offset)
    assert np.array_equal(unpack_reference(widened, 0, shape[0]), values + offset)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("place", [(0, 0), (150, 77), (299, 511)])
def test_the_code_scan_sees_a_single_outlier(bits, place):
    values = np.full((300, 512), 2 ** (bits - 1))
    for outlier in (0, 2**bits - 1):
        values[place] = outlier
        assert kernels.code_range(pack(values, bits)) == (values.min(), values.max())


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_pack_along_rows_and_down_columns(bits):
    values = random_codes((77, 6), 0, 2**bits).astype(np.uint8)
    assert np.array_equal(pack_fields(values.T, bits, 80), bit_stream(values.T, bits, 80))
    words = pack_down_columns(InMemory("U8", values), bits)
    assert np.array_equal(words.read(), pack(values.T, bits, Packing.COLUMN_STREAM).tensor.read())
    assert np.array_equal(words.read_rows(1, 3), words.read()[1:3])
    assert np.array_equal(PackedDownColumns(words, bits, 77).read_rows(35, 77), values[35:])
    padded = InMemory("I32", pack(values.T, bits, Packing.PADDED_WORDS).tensor.read().T.copy())
    assert np.array_equal(PackedDownColumns(padded, bits, 77, padded=True).read_rows(35, 77), values[35:])


def test_int8_values_outside_the_declared_width_are_an_error():
    codes = Codes(InMemory("I8", np.full((2, 8), 9)), Packing.SIGNED_BYTES, 4, 2, 8)
    with pytest.raises(CheckpointError, match="outside the 4 bits"):
        kernels.read_stream(codes, 0, 2)


def test_codes_that_their_tensor_cannot_hold_never_reach_a_kernel():
    with pytest.raises(ValueError, match="does not hold"):
        Codes(InMemory("I32", np.zeros((2, 3))), Packing.STREAM, 4, 2, 32)
