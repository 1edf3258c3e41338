"""The GPU's pass over new codes gives the CPU's sums, and so the CPU's verdicts."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cell_faults import FAULTS, plant
from tests.kernels.test_rounding import heavy_tailed
from tests.support.gpus import SIZES
from tests.verifiers.test_screening import SCHEMES, rounded
from weighbridge.ir.reference import unpack_reference
from weighbridge.ir.scheme import FP4, FP8, Scheme
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.fields import pack_fields
from weighbridge.kernels.gpu.device import Work
from weighbridge.kernels.screening import screen
from weighbridge.verifiers.weights.lossy import assess

SCREENED = [*SCHEMES, Scheme(FP4, 1, 32, "F8_E8M0")]


def with_codes(weight, codes):
    stream = InMemory("U8", pack_fields(codes, weight.codes.bits, weight.codes.tensor.shape[1]))
    return replace(weight, codes=replace(weight.codes, tensor=stream))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scheme", SCREENED, ids=str)
def test_sound_rows_get_the_sums_of_the_cpu_and_a_wrong_code_marks_its_row(gpu, scheme, size):
    rows, columns = (16, 75) if size == "few" else (1100, 4107)
    source = heavy_tailed((rows, columns), ("BF16", "F16", "F32")[SCREENED.index(scheme) % 3])
    weight, is_wrong = rounded(source, scheme), np.arange(rows) % 3 == 1
    codes = unpack_reference(weight.codes, 0, weight.shape[0]).astype(np.uint8)
    codes[is_wrong, np.abs(source.read_floats()[is_wrong]).argmax(axis=1)] ^= 1 << (scheme.element.bits - 1)
    faulty = with_codes(weight, codes)
    found, wanted = gpu.screen(faulty, source, rows), screen(faulty, source, rows)
    np.testing.assert_array_equal(found.suspect != 0, is_wrong)
    np.testing.assert_allclose(np.array(found)[:, ~is_wrong], np.array(wanted)[:, ~is_wrong], rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCREENED, ids=str)
def test_planted_faults_get_the_verdicts_of_the_cpu(gpu, scheme):
    source, rng = heavy_tailed((331, 320)), np.random.default_rng(0)
    weight = rounded(source, scheme)
    assert assess(weight, source, gpu=gpu).objection is None
    assert gpu.layers(Work.COMPARING) == (1, 0)
    planted = list(filter(None, (plant(weight, fault, rng) for fault in FAULTS.values())))
    objections = [assess(faulty, source, gpu=gpu).objection for faulty in planted]
    assert objections == [assess(faulty, source).objection for faulty in planted]
    assert sum(map(bool, objections)) > len(planted) / 2


@pytest.mark.parametrize("scheme", [SCHEMES[0], Scheme(FP8, 1, 32, "BF16")], ids=str)
def test_a_row_with_a_value_that_is_not_finite_is_never_cleared(gpu, scheme):
    source = heavy_tailed((16, 64))
    weight = rounded(source, scheme)
    source.values[:3, -1] = weight.scales.values[3:6, -1] = np.nan, np.inf, -np.inf
    codes = unpack_reference(weight.codes, 0, weight.shape[0]).astype(np.uint8)
    if scheme.element == FP8:
        codes[6, 0] = 0x7F
    suspects = gpu.screen(with_codes(weight, codes), source, 16).suspect != 0
    assert suspects.tolist() == [True] * 6 + [scheme.element == FP8] + [False] * 9
