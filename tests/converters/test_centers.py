"""Integers with a center: decoding them, the moves to and from zero points, and new codes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weights import pack, random_weight
from weighbridge.converters.planning.exact_moves import Reachable
from weighbridge.formats.adapter import Target
from weighbridge.formats.dense.adapter import Dense
from weighbridge.ir.reference import decode_reference, unpack_reference
from weighbridge.ir.scheme import Fidelity, Scheme, affine, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.encode import choose_parameters, encode_cells
from weighbridge.kernels.feedback import round_with_feedback
from weighbridge.verifiers.weights.pairs import Pair, judge

SHAPE = (16, 128)
SYMMETRIC = Scheme(integer(4), 1, 64, "BF16")
ASYMMETRIC = replace(SYMMETRIC, zero="int")


def reach(weight, scheme):
    return Reachable(weight, Dense(), Target("BF16")).reach(scheme)


def fidelity(found, wanted):
    return judge(Pair("layer", found, wanted)).fidelity


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_weight_is_its_code_times_the_scale_plus_the_center(bits):
    weight = random_weight(affine(bits, 32, "BF16"), SHAPE)
    scales, centers = (part.read_floats(np.float64).repeat(32, 1) for part in (weight.scales, weight.centers))
    expected = unpack_reference(weight.codes, 0, 16) * scales + centers
    assert np.array_equal(decode_reference(weight), expected)
    assert np.array_equal(Decoded(weight).read(), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (SYMMETRIC, affine(4, 64, "BF16"), Fidelity.EXACT),
        (SYMMETRIC, affine(5, 32, "F32"), Fidelity.EXACT),
        (ASYMMETRIC, affine(4, 32, "F32"), Fidelity.EXACT),
        (ASYMMETRIC, affine(4, 64, "BF16"), Fidelity.ROUNDED),
        (replace(ASYMMETRIC, scale_dtype="F32"), affine(4, 32, "F16"), Fidelity.ROUNDED),
        (affine(3, 64, "BF16"), affine(4, 32, "F16"), Fidelity.EXACT),
        (affine(4, 64, "F32"), affine(4, 64, "BF16"), Fidelity.ROUNDED),
        (affine(4, 64, "BF16"), replace(SYMMETRIC, zero="float"), Fidelity.ROUNDED),
    ],
    ids=str,
)
def test_a_move_changes_no_more_than_it_says(source, target, expected):
    weight = random_weight(source, SHAPE)
    reached = reach(weight, target)
    before, after = decode_reference(weight), decode_reference(reached.weight)
    assert np.abs(after - before).max() <= 2 * reached.bound * np.abs(before).max()
    assert (reached.bound == 0) == (expected is Fidelity.EXACT)
    assert fidelity(reached.weight, weight) is expected


@pytest.mark.parametrize("scheme", [SYMMETRIC, ASYMMETRIC], ids=str)
def test_zero_points_come_back_from_rounded_centers(scheme):
    weight = random_weight(scheme, SHAPE)
    centered = reach(weight, affine(4, 64, "BF16")).weight
    back = reach(centered, scheme).weight
    assert fidelity(back, weight) is Fidelity.EXACT
    assert fidelity(back, centered) is (Fidelity.ROUNDED if scheme.zero else Fidelity.EXACT)


def test_zero_points_may_go_into_wider_codes():
    weight = random_weight(ASYMMETRIC, SHAPE)
    centered = reach(weight, affine(4, 64, "BF16")).weight
    codes = unpack_reference(weight.codes, 0, 16).astype(int) + 128 - weight.zeros.read().repeat(64, 1)
    folded = replace(weight, scheme=replace(SYMMETRIC, element=integer(8)), zeros=None, codes=pack(codes, 8))
    assert fidelity(folded, centered) is Fidelity.ROUNDED
    codes[5, 7] += 1
    assert fidelity(replace(folded, codes=pack(codes, 8)), centered) is None


def test_centers_between_two_steps_are_no_zero_points():
    weight = random_weight(affine(4, 64, "F16"), SHAPE)
    assert reach(weight, ASYMMETRIC) is None
    assert reach(weight, SYMMETRIC) is None


@pytest.mark.parametrize("part", ["centers", "scales", "codes"])
def test_the_smallest_fault_is_no_rounding(part):
    weight = random_weight(ASYMMETRIC, SHAPE)
    moved = reach(weight, affine(4, 64, "BF16")).weight
    tensor = moved.codes.tensor if part == "codes" else getattr(moved, part)
    values = tensor.read().copy()
    values.view(np.uint16)[3, 1] ^= 2
    changed = InMemory(tensor.dtype, values)
    faulty = replace(moved, **{part: replace(moved.codes, tensor=changed) if part == "codes" else changed})
    assert fidelity(faulty, weight) is None
    assert fidelity(faulty, moved) is None


def test_new_codes_are_the_nearest_under_the_center_as_stored():
    cells = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
    parameters = choose_parameters(cells, affine(8, 64, "BF16"))
    codes = encode_cells(cells, integer(8), parameters)[0]
    steps, centers = parameters.steps[:, None], parameters.centers.astype(np.float32)[:, None]
    assert np.array_equal(codes, np.clip(np.rint((cells - centers) / steps), 0, 255))
    rounded = round_with_feedback(cells.T, np.eye(64), integer(8), parameters)[0]
    np.testing.assert_allclose(rounded.T, codes * steps + centers, atol=1e-6)
