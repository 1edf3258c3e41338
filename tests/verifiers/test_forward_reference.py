"""The forward check's fast decoders, held to the plain one bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

import weighbridge
from tests.support.fixtures import base_of, checkpoints
from tests.support.kernels import DEVICES, INT4, NVFP4, SCHEMES, awkward_shape, checkpoint_of, run_check
from tests.support.weights import random_weight
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.reference import decode_stored
from weighbridge.ir.scheme import Scheme, affine, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Packing
from weighbridge.verifiers.forward.reference import bands, with_numba, with_torch


@pytest.fixture(params=["numba", *DEVICES])
def assert_decodes(request, monkeypatch):
    def check(weight):
        # Several bands, and tiles that do not divide them.
        band = weight.codes.columns * max(weight.shape[0] // 3, 1)
        monkeypatch.setattr(with_numba, "_BAND_WEIGHTS", band)
        if request.param == "numba":
            parts = [(start, tile.copy()) for start, tile in with_numba.decode_tiles(weight, band // 3)]
        else:
            decoded = with_torch.decode_bands(weight, band, request.param)
            parts = [(start, values.cpu().numpy()) for start, values in decoded]
        starts, tiles = zip(*parts, strict=True)
        assert list(starts) == [0, *np.cumsum([len(tile) for tile in tiles[:-1]])]
        wanted = decode_stored(weight, 0, weight.shape[0])[:, : weight.used_columns]
        np.testing.assert_array_equal(np.concatenate(tiles), wanted, strict=True)

    return check


@pytest.mark.parametrize("scheme", [*SCHEMES, affine(4, 32, "F16"), affine(5, 32, "F32")], ids=str)
def test_every_scheme(assert_decodes, scheme):
    assert_decodes(random_weight(scheme, awkward_shape(scheme)))


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        *((Packing.COLUMN_STREAM, bits) for bits in (2, 3, 4, 8)),
        *((Packing.PADDED_WORDS, bits) for bits in (3, 5)),
        *((Packing.SIGNED_BYTES, bits) for bits in (4, 8)),
        (Packing.INTERLEAVED, 4),
    ],
)
@pytest.mark.parametrize("shape", [(40, 141), (8, 1), (24, 10)])
def test_every_packing(assert_decodes, packing, bits, shape):
    assert_decodes(random_weight(Scheme(integer(bits), 1, 32, "F16", zero="int"), shape, packing=packing))


def test_every_fixture(assert_decodes):
    kinds = {
        (weight.scheme, weight.codes.packing, weight.shape, type(weight.codes.tensor), path): weight
        for path in checkpoints()
        for weight in weighbridge.open(path, base=base_of(path)).weights.values()
    }
    assert len(kinds) > 50
    for weight in kinds.values():
        assert_decodes(weight)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_global_divisor_and_values_that_are_not_finite(assert_decodes):
    weight = random_weight(replace(NVFP4, scale_dtype="F32"), (40, 160))
    weight.scales.values[-1, :3] = np.nan, np.inf, 0
    assert_decodes(replace(weight, global_scale=weight.global_scale.oriented(divides=True)))


def test_a_group_index_outside_the_scales_is_never_followed(assert_decodes):
    weight = random_weight(replace(INT4, reordered=True), (8, 64))
    with pytest.raises(ValueError, match="g_idx"):
        assert_decodes(replace(weight, group_index=InMemory("I32", np.full(64, 2))))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_reference_that_goes_wrong_stops_the_check(monkeypatch, backend):
    monkeypatch.setattr(bands.Layout, "of", lambda codes: bands.Layout(4, 1, 2, offset=1))
    with pytest.raises(WeighbridgeError, match="reference decoders disagree"):
        run_check(checkpoint_of([INT4], (8, 32)), backend)


@pytest.mark.parametrize(
    ("found", "exact"), [(1.0, np.inf), (np.inf, np.inf), (np.nan, 1.0), (1.0, np.nan), (1.001, 1.0)]
)
def test_the_shortcut_lets_no_doubtful_weight_pass(found, exact):
    assert with_numba.count_apart(np.float32([[found, 2.0]]), np.array([[exact, 2.0]]), 1e-6, 1e-30) == 1
