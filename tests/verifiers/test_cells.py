"""New codes against the dense original: single faults are named, and sound work raises no alarm."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file

import weighbridge
from benchmarks.cell_faults import FAULTS, plant
from tests.support.fixtures import fixture
from tests.support.weights import pack, random_weight
from weighbridge.converters.planning.named_schemes import MXFP4, NVFP4, codebook_scheme
from weighbridge.families import family_of
from weighbridge.ir.reference import decode_reference, levels, unpack_reference
from weighbridge.ir.scheme import CODEBOOK4, FP6, FP8, WHOLE, Scheme, TransformKind, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Weight
from weighbridge.kernels.deviations import Comparison
from weighbridge.verifiers.weights.pairs import Pair, judge
from weighbridge.verifiers.weights.peers import against_peers, name_swaps

SHAPE, WIDTH = (192, 256), 64
LAYERS = [f"model.layers.{n}.mlp.down_proj" for n in range(5)]
METHODS = ("rounding", "gptq", "tuned")


@cache
def original(seed):
    """Rows and columns of unequal sizes, and long tails, as in a trained model."""
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, 0.3, (SHAPE[0], 1)) * rng.lognormal(0, 0.2, SHAPE[1])
    return InMemory("BF16", 0.02 * sizes * rng.standard_t(8, SHAPE))


def quantize(values, method, bits=4, dead=()):
    """Asymmetric groups, by each method as its paper gives it. Nothing here is the product's."""
    rng, values, top = np.random.default_rng(0), values.astype(np.float64), 2**bits - 1
    values[:, list(dead)] = 0
    cells = values.reshape(SHAPE[0], -1, WIDTH)
    scales = InMemory("BF16", np.ptp(cells, axis=2) / top)
    zeros = np.rint(-cells.min(axis=2) / scales.read_floats())
    step, zero = (each.repeat(WIDTH, axis=1) for each in (scales.read_floats(), zeros))
    nudges = rng.uniform(-0.4, 0.4, SHAPE) if method == "tuned" else 0
    codes = np.clip(np.rint(values / step + nudges) + zero, 0, top)
    if method == "gptq":
        inputs = rng.normal(size=(600, SHAPE[1])) + rng.normal(size=(600, 24)) @ rng.normal(
            size=(24, SHAPE[1])
        )
        inputs[:, list(dead)] = 0
        hessian = inputs.T @ inputs
        factor = np.linalg.cholesky(np.linalg.inv(hessian + hessian.trace() / 25600 * np.eye(SHAPE[1]))).T
        for k in range(SHAPE[1]):
            codes[:, k] = np.clip(np.rint(values[:, k] / step[:, k]) + zero[:, k], 0, top)
            error = values[:, k] - (codes[:, k] - zero[:, k]) * step[:, k]
            values[:, k:] -= np.outer(error / factor[k, k], factor[k, k:])
    scheme = Scheme(integer(bits), 1, WIDTH, "BF16", "int")
    return Weight("layer", SHAPE, scheme, pack(codes.astype(int), bits), scales, InMemory("U8", zeros))


@cache
def sound(method, seed, bits=4):
    return quantize(original(seed).read_floats(), method, bits)


@cache
def alone(method, seed, bits):
    return judge(Pair(LAYERS[seed], sound(method, seed, bits), original(seed)))


def findings(method, first, bits=4, **options):
    """Those of a model whose first layer is `first`, and whose others are sound."""
    pairs = {name: Pair(name, sound(method, n, bits), original(n)) for n, name in enumerate(LAYERS)}
    pairs[LAYERS[0]] = Pair(LAYERS[0], first, original(0), **options)
    verdicts = {name: alone(method, n, bits) for n, name in enumerate(LAYERS)}
    verdicts[LAYERS[0]] = judge(pairs[LAYERS[0]])
    verdicts |= against_peers(family_of({}), pairs, verdicts)
    verdicts |= dict(name_swaps(pairs, verdicts))
    return [finding for verdict in verdicts.values() for finding in verdict.findings]


def graded(found):
    return [(finding.code, finding.severity) for finding in found]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("method", METHODS)
def test_sound_work_has_no_finding(method, bits):
    assert findings(method, sound(method, 0, bits), bits) == []


# What lies within the noise of a calibrated method, for good or in some places.
SUBTLE = {
    "rounding": "one scale times 1.1|one scale times 1.05|neighbouring scales|lowest bit|times 1.01",
    "gptq": "times 1.2|times 1.1|times 1.0|times 0.97|neighbouring scales|one code|one word",
    "tuned": "times 1.2|times 1.1|times 1.0|neighbouring scales|lowest bit",
}


@pytest.mark.parametrize(
    ("method", "fault"),
    [(m, name) for m in METHODS for name in FAULTS if not any(part in name for part in SUBTLE[m].split("|"))],
)
def test_a_single_fault_fails_its_layer_alone(method, fault):
    rng = np.random.default_rng(0)
    for _ in range(3):
        found = findings(method, plant(sound(method, 0), FAULTS[fault], rng))
        assert {finding.tensor for finding in found if finding.severity == "error"} == {LAYERS[0]}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("one scale times 1.5", "times its size in row 163, columns 128 to 191, as from wrong scales"),
        ("one scale times -1", "in row 163, columns 128 to 191, as from a flipped sign"),
        ("one scale times 0", "only zeros in row 163, columns 128 to 191"),
        ("one zero point off by one", "in row 163, columns 128 to 191, as from wrong zero points"),
        ("64 rows times 1.5", "times its size in rows 128 to 191"),
        ("one run of columns times 1.5", "times its size in columns 128 to 191"),
        ("last word of every row zeroed", "one code throughout in columns 248 to 255"),
        ("all scales times 0.875", "times its size in the whole layer"),
        ("two rows swapped", "rows that were swapped"),
        ("two columns swapped", "columns that were swapped"),
        ("neighbouring codes swapped throughout", "codes packed in another order"),
        ("scales shifted by a group", "the scales of the group before"),
        ("scales shifted by a row", "the scales of the row before"),
        ("scales transposed", "scales that are wrong or in another order"),
    ],
)
def test_the_place_and_the_likely_cause_are_named(method, fault, told):
    (finding,) = findings(method, plant(sound(method, 0), FAULTS[fault], np.random.default_rng(0)))
    assert told in finding.found


def test_among_rounded_layers_one_wrong_code_is_named():
    weight = sound("rounding", 0)
    codes = unpack_reference(weight.codes, 0, SHAPE[0])
    codes[37, 101] ^= 2
    (finding,) = findings("rounding", replace(weight, codes=pack(codes, 4)))
    assert (
        finding.code == "layer-unlike-peers" and "row 37, column 101, as from a wrong code" in finding.found
    )


@pytest.mark.parametrize("method", ["gptq", "tuned"])
def test_a_row_must_keep_its_largest_weight(method):
    weight = sound(method, 0)
    codes = unpack_reference(weight.codes, 0, SHAPE[0])
    for row in (5, 150, 180):
        column = np.abs(original(0).read_floats()[row]).argmax()
        faulty = codes.copy()
        faulty[row, column] = weight.zeros.read_floats()[row, column // WIDTH]
        (finding,) = findings(method, replace(weight, codes=pack(faulty, 4)))
        assert finding.severity == "error" and f"row {row}" in finding.found


def test_a_layer_in_the_place_of_another_is_named():
    (finding,) = findings("rounding", sound("rounding", 3))
    assert finding.found.startswith(f"the weights of {LAYERS[3]}")


def fine_tuned(share, rank=8):
    rng, values = np.random.default_rng(1), original(0).read_floats()
    change = rng.normal(size=(SHAPE[0], rank)) @ rng.normal(size=(rank, SHAPE[1]))
    return values + change * (share * values.std() / change.std())


@pytest.mark.parametrize(
    ("peers", "method", "bits", "share"),
    [
        ("rounding", "rounding", 4, 0.02),
        ("rounding", "rounding", 8, 0.002),
        ("gptq", "gptq", 4, 0.05),
        ("gptq", "rounding", 4, 0.05),
        ("tuned", "tuned", 4, 0.1),
    ],
)
def test_a_stale_layer_of_another_fine_tune_fails(peers, method, bits, share):
    found = findings(peers, quantize(fine_tuned(share), method, bits), bits)
    assert [(finding.tensor, finding.severity) for finding in found] == [(LAYERS[0], "error")]


@pytest.mark.parametrize(("bits", "share"), [(4, 0.04), (8, 0.01)])
@pytest.mark.parametrize(("allow_lossy", "severity"), [(False, "error"), (True, "warning")])
def test_another_fine_tune_is_told_without_peers(bits, share, allow_lossy, severity):
    verdict = judge(Pair("layer", quantize(fine_tuned(share), "rounding", bits), original(0), allow_lossy))
    assert graded(verdict.findings) == [("quantized-from-other-weights", severity)]


@pytest.mark.parametrize(
    ("method", "dead", "expected"),
    [
        ("gptq", (3, 70, 71, 200), ("columns-zeroed", "warning")),
        ("gptq", range(248, 256), ("error-unexplained", "error")),
        ("rounding", (70,), ("layer-unlike-peers", "error")),
    ],
)
def test_zeroed_columns_are_sound_only_as_gptq_leaves_them(method, dead, expected):
    assert graded(findings(method, quantize(original(0).read_floats(), method, dead=dead)))[-1] == expected


def test_one_calibrated_layer_among_rounded_ones_is_only_doubted():
    assert graded(findings("rounding", sound("gptq", 0))) == [("layer-unlike-peers", "warning")]


def test_a_layer_in_a_scheme_of_its_own_may_have_a_quantizer_of_its_own():
    assert findings("rounding", sound("tuned", 0, 3)) == []


SCHEMES = [
    Scheme(integer(4), 1, 20, "F16", "float"),
    Scheme(integer(3), 1, 32, "BF16", "int", reordered=True),
    Scheme(integer(8), WHOLE, WHOLE, "F32"),
    Scheme(integer(4), 1, WHOLE, "F32", global_scale="row"),
    Scheme(FP8, 16, 32, "F32"),
    Scheme(FP6, 1, 32, "F8_E8M0"),
    NVFP4,
    MXFP4,
    replace(NVFP4, input_transform=TransformKind("per-block", 16)),
    Scheme(integer(4), 1, 32, "F32", output_transform=TransformKind("hadamard", 4), residual_rank=2),
    Scheme(CODEBOOK4, 1, 32, "F32"),
    replace(codebook_scheme(32), input_transform=None),
]


def with_an_original(scheme):
    """A random weight, and a matrix that rounds to it: each value is off by less than half a step."""
    weight = random_weight(scheme, (44, 160))
    if weight.codebook is not None:
        table = np.random.default_rng(0).permutation(np.linspace(-2, 2, weight.codebook.size))
        weight = replace(weight, codebook=InMemory("F32", table))
    values = decode_reference(weight)
    return weight, InMemory("F32", values * np.random.default_rng(0).uniform(0.998, 1.002, values.shape))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_kernel_sums_what_the_reference_decoder_gives(scheme):
    weight = with_an_original(scheme)[0]
    wanted = InMemory("F32", decode_reference(random_weight(scheme, weight.shape, seed=1)))
    comparison = Comparison(weight, wanted)
    (tile,) = comparison.tiles(0, 44)
    sums = comparison.sums(tile, np.zeros(160, np.float32), 1e-9, comparison.column_totals())
    values = comparison.values(tile)
    if weight.is_plain:
        np.testing.assert_allclose(values, decode_reference(weight), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(sums.error, np.square(values - tile.wanted).sum(axis=1), rtol=1e-4)
    table = levels(scheme.element) if weight.codebook is None else weight.codebook.read_floats()
    table = table[(table >= tile.levels.min()) & (table <= tile.levels.max())]
    each = [comparison.values(tile._replace(levels=np.full(weight.shape, level))) for level in table]
    is_missed = np.abs(values - tile.wanted) > np.abs(np.array(each) - tile.wanted).min(axis=0) * (1 + 1e-6)
    # The kernel spares near ties.
    assert (sums.misses <= is_missed.sum(axis=1)).all() and sums.misses.sum() > 0.9 * is_missed.sum()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_one_wrong_scale_fails_in_any_scheme(scheme):
    weight, wanted = with_an_original(scheme)
    assert findings_alone(weight, wanted) == []
    faulty = plant(weight, FAULTS["one scale times 2"], np.random.default_rng(0))
    assert findings_alone(faulty, wanted) == [("error-unexplained", "error")]


def double_quantized(values):
    """As bitsandbytes does it, with the tables of one of its own files."""
    stored = load_file(fixture("vendor/bnb-nf4-double-skip") / "model.safetensors")
    table, nested = (
        next(v.numpy() for k, v in stored.items() if k.endswith(end)) for end in (".quant_map", "d_quant_map")
    )
    cells = values.reshape(-1, WIDTH)
    peaks = np.abs(cells).max(axis=1)
    codes = np.abs((cells / peaks[:, None])[..., None] - table).argmin(axis=2).reshape(values.shape)
    blocks = (peaks - peaks.mean()).reshape(-1, 256)
    tops = np.abs(blocks).max(axis=1, keepdims=True)
    scales = nested[np.abs((blocks / tops)[..., None] - nested).argmin(axis=2)] * tops + peaks.mean()
    scheme, scales = Scheme(CODEBOOK4, 1, WIDTH, "F32"), InMemory("F32", scales.reshape(len(values), -1))
    extras = {"codebook": InMemory("F32", table), "scale_offset": float(peaks.mean())}
    return Weight("layer", values.shape, scheme, pack(codes, 4), scales, **extras)


def test_scales_that_were_quantized_after_the_codes_are_sound():
    values = original(0).read_floats() * np.where(np.arange(SHAPE[0]) % 9, 1, 0.03)[:, None]
    values[::40, 5] *= 60
    weight, wanted = double_quantized(values), InMemory("F32", values)
    assert findings_alone(weight, wanted) == [] != findings_alone(replace(weight, scale_offset=None), wanted)
    assert findings_alone(plant(weight, FAULTS["one scale times 1.5"], np.random.default_rng(0)), wanted)
    assert all(
        w.scale_offset for w in weighbridge.open(fixture("vendor/bnb-nf4-double-skip")).weights.values()
    )


def test_an_outlier_may_leave_no_scale_for_the_small_cells_of_its_row():
    values = original(0).read_floats().copy()
    values[9, 0] = 400 * values[9].std()
    weight = quantize(values, "rounding")
    scales = weight.scales.read_floats().copy()
    scales[9, 1:] = 0
    assert findings_alone(replace(weight, scales=InMemory("BF16", scales)), InMemory("F32", values)) == []


def findings_alone(weight, wanted):
    return graded(judge(Pair("layer", weight, wanted)).findings)


def test_a_residual_that_adds_to_the_error_fails():
    weight, rng = sound("rounding", 0), np.random.default_rng(0)
    left = np.zeros((SHAPE[0], 1))
    left[9] = 0.01
    residual = InMemory("F16", left), InMemory("F16", rng.normal(size=(1, SHAPE[1])))
    faulty = replace(weight, scheme=replace(weight.scheme, residual_rank=1), residual=residual)
    (finding,) = findings("rounding", faulty)
    assert finding.found.endswith("in row 9")
