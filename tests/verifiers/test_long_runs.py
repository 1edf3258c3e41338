"""Large tensors are compared in runs and bands. One fault must show wherever it lies among them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weights import pack, random_weight
from weighbridge.ir.dtypes import round_to, same_bytes, to_float
from weighbridge.ir.reference import decode_reference, unpack_reference
from weighbridge.ir.scheme import FP8, Fidelity, Scheme, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Packing
from weighbridge.kernels import codes, decode
from weighbridge.kernels.scales import deciding_scales, round_scales, surely_fit
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.verifiers.audit import values as audit_values
from weighbridge.verifiers.weights import packed, values
from weighbridge.verifiers.weights.pairs import Pair, judge

W4 = Scheme(integer(4), 1, 128, "BF16")
SHAPE = ROWS, COLUMNS = 392, 256
_RANDOM = np.random.default_rng(0)
PLACES = [
    *((row, column) for row in (0, 127, 128, 255, 256, 383, 384, ROWS - 1) for column in (0, COLUMNS - 1)),
    *zip(_RANDOM.integers(ROWS, size=8).tolist(), _RANDOM.integers(COLUMNS, size=8).tolist(), strict=True),
]


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    for module in (codes, decode, values):
        monkeypatch.setattr(module, "RUN_BYTES", 16 << 10)
    for name in ("TILE_BYTES", "_BAND_BYTES", "_ONLY_BAND_BYTES"):
        monkeypatch.setattr(codes, name, 16 << 10)
    monkeypatch.setattr(decode, "_BAND_WEIGHTS", 1)
    monkeypatch.setattr(packed, "_SHORT_CELLS_AT_ONCE", 1024)


@pytest.fixture
def stored(tmp_path):
    def store(dtype, array, name="file"):
        (tmp_path / name).write_bytes(b"odd" + array.tobytes())
        return StoredTensor(dtype, array.shape, str(tmp_path / name), 3)

    return store


def flipped(array, place):
    changed = array.copy()
    changed.view(f"u{array.itemsize}")[place] ^= 1
    return changed


@pytest.mark.parametrize("size", [100, 40_001])
def test_one_bit_makes_bytes_differ(size):
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    assert same_bytes(data, data.copy()) and not same_bytes(data, data[:-1])
    assert not any(same_bytes(data, flipped(data, place)) for place in (0, size // 2, size - 1))
    assert same_bytes(data[::-1], data[::-1].copy()) and not same_bytes(data[::-1], data)


def test_one_bit_makes_stored_tensors_differ(stored):
    data = np.random.default_rng(0).integers(0, 1 << 30, SHAPE, np.int32)
    original = stored("I32", data, "original")
    assert values.identical(stored("I32", data), original)
    assert not any(values.identical(stored("I32", flipped(data, place)), original) for place in PLACES)


@pytest.mark.parametrize("packing", [Packing.STREAM, Packing.COLUMN_STREAM, Packing.INTERLEAVED])
def test_one_wrong_code_fails_in_every_packing(packing, stored):
    weight = random_weight(W4, SHAPE)
    fields = unpack_reference(weight.codes, 0, ROWS).astype(np.uint8)

    def holding(fields):
        repacked = pack(fields, 4, packing)
        return replace(weight, codes=replace(repacked, tensor=stored("I32", repacked.tensor.read())))

    assert judge(Pair("layer", holding(fields), weight)).fidelity is Fidelity.EXACT
    for place in PLACES:
        assert not packed.same_levels(holding(flipped(fields, place)), weight)
        assert not packed.same_levels(weight, holding(flipped(fields, place)))


@pytest.mark.parametrize(("least", "is_rounded"), [(2.0**-10, False), (1.5 * 2.0**-24, True)])
def test_one_wrong_scale_fails_among_repeated_ones(least, is_rounded, monkeypatch):
    weight = random_weight(W4, SHAPE)
    scales = weight.scales.read_floats()
    scales[0, 0] = least
    weight = replace(weight, scales=InMemory("BF16", scales))
    repeated = round_to(weight.scales.read_floats(), "F16").repeat(4, axis=1)

    def under(scales):
        return replace(weight, scheme=Scheme(integer(4), 1, 32, "F16"), scales=InMemory("F16", scales))

    changes = packed.scale_rounding(under(repeated), weight)
    assert changes[0] == 0 and (changes[1] > 0) == is_rounded
    for row, column in PLACES:
        for cells in (column // 32, slice(4, 8)):
            assert packed.scale_rounding(under(flipped(repeated, (row, cells))), weight) is None
    monkeypatch.setattr(packed, "_repeats_scales", lambda *_: False)
    assert packed.scale_rounding(under(repeated), weight) == changes


@pytest.mark.parametrize("scale", [1e6, np.nan, 1.5 * 2.0**-24])
def test_scales_that_float16_ruins_are_not_called_rounded(scale):
    weight = random_weight(W4, SHAPE)
    scales = np.full(weight.scales.shape, 2.0**-20)
    scales[-1, -1] = scale
    weight = replace(weight, scales=InMemory("BF16", scales))
    found = replace(
        weight, scheme=replace(W4, scale_dtype="F16"), scales=InMemory("F16", weight.scales.read_floats())
    )
    assert packed.scale_rounding(found, weight) is None


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(W4, "BF16"), (replace(W4, zero="int"), "F16"), (Scheme(FP8, 16, 64, "BF16"), "BF16")],
    ids=str,
)
def test_one_step_off_the_nearest_value_fails_a_dense_copy(scheme, dtype, stored):
    weight = random_weight(scheme, SHAPE)
    exact = decode_reference(weight)
    dense = round_to(exact, dtype)
    error = to_float(dense, dtype, np.float64) - exact
    clean = values.measure(stored(dtype, dense), decode.Decoded(weight))
    assert (clean.count, clean.not_nearest) == (dense.size, 0)
    assert (clean.worst, clean.largest) == (np.abs(error).max(), np.abs(exact).max())
    assert clean.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact), 1e-5)
    for place in PLACES:
        assert values.measure(stored(dtype, flipped(dense, place)), decode.Decoded(weight)).not_nearest == 1
    for wrong in (np.nan, np.inf, 2 * np.abs(exact).max()):
        dense[-1, -1] = wrong
        verdict = judge(Pair("layer", stored(dtype, dense), weight))
        assert verdict.fidelity is None and f"row {ROWS - 1}, column {COLUMNS - 1}" in verdict.note


@pytest.mark.parametrize("packing", [Packing.STREAM, Packing.COLUMN_STREAM])
def test_one_scale_sets_the_difference_of_two_quantized_weights(packing):
    weight = random_weight(W4, SHAPE, packing=packing)
    exact = decode_reference(weight)
    for row, column in PLACES:
        other = replace(weight, scales=InMemory("BF16", flipped(weight.scales.read(), (row, column // 128))))
        error = decode_reference(other) - exact
        found = values.measure(decode.Decoded(other), decode.Decoded(weight))
        assert (found.not_nearest, found.worst) == (np.count_nonzero(error), np.abs(error).max())
        assert found.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact), 1e-5)


@pytest.mark.parametrize(("source", "target"), [("BF16", "F16"), ("F16", "BF16")])
def test_the_quick_looks_at_scales_agree_with_a_full_one(source, target):
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        bits = random.integers(0, 0x7FFF - 600) + random.integers(0, random.choice([1, 600]), 6)
        bits = (bits * (random.random(6) > 0.1) | (random.random(6) < 0.1) << 15).astype(np.uint16)
        scales = InMemory("U16", bits).view(source)
        numbers = scales.read_floats()
        fits = np.array_equal(to_float(round_to(numbers, target), target), numbers, equal_nan=True)
        outcomes.add((surely_fit(scales, target), fits))
        few = deciding_scales(scales.read(), source, target)
        assert round_scales(few, target)[1] == round_scales(scales.read_floats(np.float64), target)[1]
    assert {(True, True), (False, False)} <= outcomes and (True, False) not in outcomes


@pytest.mark.parametrize("first", [0, 16, 368, ROWS - 16])
def test_a_blank_tile_is_found_anywhere(first, stored, monkeypatch):
    monkeypatch.setattr(audit_values, "TILE_BYTES", 16 * COLUMNS)
    data = np.ones(SHAPE, np.uint8)
    data[first : first + 16] = 0
    assert audit_values._has_blank_tile(stored("U8", data))
    data[first + 15, -1] = 1
    assert not audit_values._has_blank_tile(stored("U8", data))
