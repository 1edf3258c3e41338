"""Screening and judging tiles together only save time: no verdict depends on them."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cell_faults import FAULTS, plant
from tests.kernels.test_rounding import NVFP4, heavy_tailed, rounder_of
from tests.verifiers.test_cells import original, sound
from weighbridge.ir.reference import decode_reference, unpack_reference
from weighbridge.ir.scheme import FP4, FP6, FP8, FP8_E5M2, WHOLE, Scheme, affine, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Codes, Factor, Packing, Weight
from weighbridge.kernels import deviations
from weighbridge.kernels.deviations import Comparison
from weighbridge.kernels.fields import pack_fields
from weighbridge.kernels.screening import screen
from weighbridge.verifiers.weights import evidence
from weighbridge.verifiers.weights.lossy import assess

SCHEMES = [
    Scheme(integer(4), 1, 32, "BF16"),
    Scheme(integer(3), 1, 20, "F16", "int"),
    Scheme(integer(8), 1, WHOLE, "F32"),
    affine(4, 32, "F16"),
    Scheme(FP8, 1, WHOLE, "BF16"),
    Scheme(FP8, 12, 32, "F32"),
    NVFP4,
]


def rounded(source, scheme):
    rounder = rounder_of(source, scheme)
    rows = rounder.rows(0, source.shape[0])
    return Weight(
        "layer",
        source.shape,
        scheme,
        Codes(InMemory("U8", rows.stream), Packing.STREAM, scheme.element.bits, *source.shape),
        InMemory(scheme.scale_dtype, rows.scales),
        zeros=None if rows.zeros is None else InMemory("U8", rows.zeros),
        centers=None if rows.centers is None else InMemory(scheme.scale_dtype, rows.centers),
        global_scale=Factor.of(rounder.multiplier, False) if scheme.global_scale else None,
    )


def assert_same_without_screening(weight, source, monkeypatch):
    quick = assess(weight, source)
    with monkeypatch.context() as patch:
        patch.setattr(evidence, "can_screen", lambda weight: False)
        full = assess(weight, source)
    assert (quick.objection, quick.straying) == (full.objection, full.straying)
    figures = [(a.limit, a.difference.relative_error, a.difference.max_error) for a in (quick, full)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-4, nan_ok=True)
    return quick


@pytest.mark.parametrize(("dtype", "shape"), [("BF16", (37, 300)), ("F16", (16, 75)), ("F32", (19, 41))])
@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(FP4, 1, 32, "F8_E8M0")], ids=str)
def test_plain_rounding_is_cleared(scheme, dtype, shape, monkeypatch):
    source = heavy_tailed(shape, dtype)
    weight = rounded(source, scheme)
    assert evidence.Evidence(Comparison(weight, source)).is_cleared
    assert assert_same_without_screening(weight, source, monkeypatch).objection is None


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_planted_faults_get_the_same_verdicts(scheme, monkeypatch):
    # Several tiles, so that those without a suspect row are skipped.
    monkeypatch.setattr(deviations, "_TILE_WEIGHTS", 64 * 320)
    source, rng = heavy_tailed((331, 320)), np.random.default_rng(0)
    weight = rounded(source, scheme)
    planted = filter(None, (plant(weight, fault, rng) for fault in FAULTS.values()))
    verdicts = [assert_same_without_screening(faulty, source, monkeypatch) for faulty in planted]
    assert sum(bool(verdict.objection) for verdict in verdicts) > len(verdicts) / 2


@pytest.mark.parametrize("element", [integer(2), integer(5), FP4, FP6, FP8, FP8_E5M2], ids=str)
def test_a_row_is_cleared_only_if_no_code_decodes_far_from_its_weight(element):
    source = heavy_tailed((4096, 32))
    weight, rng = rounded(source, Scheme(element, 1, 32, "F32")), np.random.default_rng(0)
    codes = unpack_reference(weight.codes, 0, 4096).astype(np.uint8)
    codes[np.arange(4096), rng.integers(32, size=4096)] = rng.integers(1 << element.bits, size=4096)
    stream = InMemory("U8", pack_fields(codes, element.bits, 4 * element.bits))
    faulty = replace(weight, codes=replace(weight.codes, tensor=stream))
    wanted = source.read_floats()
    further = np.abs(decode_reference(faulty) - wanted) - np.abs(decode_reference(weight) - wanted)
    is_cleared = screen(faulty, source, 4096).suspect == 0
    assert is_cleared.any() and (further <= deviations.ARITHMETIC * np.abs(wanted))[is_cleared].all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("scheme", SCHEMES[::4], ids=str)
def test_a_value_that_is_not_finite_is_never_cleared(scheme, value):
    source = heavy_tailed((200, 64))
    weight = rounded(source, scheme)
    for values in (source.values, weight.scales.values):
        kept, values[-1, -1] = values[-1, -1], value
        assert assess(weight, source).objection
        values[-1, -1] = kept


@pytest.mark.parametrize("method", ["rounding", "gptq"])
def test_tiles_judged_together_give_the_verdicts_of_single_ones(method, monkeypatch):
    monkeypatch.setattr(deviations, "_TILE_WEIGHTS", 8 * 256)
    rng = np.random.default_rng(0)
    planted = [*filter(None, (plant(sound(method, 0), fault, rng) for fault in FAULTS.values()))]
    together = [assess(weight, original(0)).objection for weight in planted]
    monkeypatch.setattr(evidence, "_CELLS_AT_ONCE", 1)
    assert [assess(weight, original(0)).objection for weight in planted] == together
    assert any(together)
