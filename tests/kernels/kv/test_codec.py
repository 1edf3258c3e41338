import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.fixtures import fixture
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.kernels.kv import reference
from weighbridge.kernels.kv.codebooks import distortion_bounds
from weighbridge.kernels.kv.codec import MixedCodec, MseCodec, find_outliers, make_codec, triton_runs_on
from weighbridge.kernels.kv.quantizer import make_quantizer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(not triton_runs_on(DEVICE), reason="needs Triton")
both_paths = pytest.mark.parametrize(
    "triton", [pytest.param(False, id="torch"), pytest.param(True, id="triton", marks=needs_triton)]
)
FUSED, TURBOKV = "fused-turboquant", "turbokv"
GOLDEN = [(FUSED, dim, bits) for dim in (64, 128) for bits in (2, 3, 4)] + [
    (TURBOKV, dim, bits) for dim in (64, 128) for bits in (2, 4)
]


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def unit_vectors(count, dim, seed=0):
    return torch.nn.functional.normalize(gaussian(count, dim, seed=seed), dim=-1)


def golden(library, dim, bits):
    tensors = load_file(fixture(f"turboquant/golden/{library.split('-')[0]}_d{dim}.safetensors"))
    return {name.removeprefix(f"b{bits}."): tensor for name, tensor in tensors.items()}


def relative_rows(found, expected):
    found, expected = (torch.as_tensor(each).double().cpu() for each in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


@pytest.mark.parametrize("path", ["reference", "torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(("library", "dim", "bits"), GOLDEN)
def test_golden_bytes(library, dim, bits, path):
    expected = golden(library, dim, bits)
    quantizer = make_quantizer(dim, bits, 42 if library == FUSED else 43, library)
    if path == "reference":
        records = reference.encode(quantizer, expected["input"].numpy())
        decoded = reference.decode(quantizer, records)
    else:
        codec = MseCodec(quantizer, triton=path == "triton")
        assert codec.kernels(DEVICE).name == path
        packed = codec.encode(expected["input"].to(DEVICE))
        records, decoded = packed.cpu().numpy(), codec.decode(packed).cpu().numpy()
    indices, norms = reference.unpack(quantizer, records)
    assert np.array_equal(quantizer.levels, expected["levels"])
    assert np.array_equal(indices[:31], expected["indices"][:31])
    assert np.array_equal(records[:31, :-4], expected["packed"][:31])
    np.testing.assert_allclose(norms, expected["norms"], rtol=1e-6)
    assert relative_rows(decoded[:31], expected["decoded"][:31]) < 1e-5
    assert not decoded[31].any()


@both_paths
def test_turbokv_keeps_bfloat16_norms(triton):
    expected = golden(TURBOKV, 64, 4)
    vectors = expected["input"].bfloat16().to(DEVICE)
    codec = make_codec(vectors, 4, seed=43, library=TURBOKV, triton=triton)
    records = codec.encode(vectors)
    assert torch.equal(records[:31, :32].cpu(), expected["packed"][:31])
    assert torch.equal(records[:, 32:].cpu().contiguous().view(torch.bfloat16)[:, 0], expected["norms_bf16"])
    assert relative_rows(codec.decode(records, torch.bfloat16), expected["decoded_bf16"]) < 2**-7


@pytest.mark.parametrize(
    ("library", "dim", "expected"),
    [
        (None, 128, {1: 0.3609, 2: 0.1160, 3: 0.0340, 4: 0.0093}),
        (None, 256, {2: 0.1168, 3: 0.0343, 4: 0.0094}),
        (FUSED, 128, {2: 0.1161, 3: 0.0340, 4: 0.0093}),
        (FUSED, 256, {2: 0.1168, 3: 0.0343, 4: 0.0094}),
        (TURBOKV, 128, {2: 0.1160, 4: 0.0093}),
        (TURBOKV, 256, {2: 0.3619, 4: 0.0162}),
    ],
)
def test_distortion_is_the_published_one(library, dim, expected):
    vectors = unit_vectors(8000, dim)
    for bits, published in expected.items():
        codec = make_codec(vectors, bits, library=library)
        distortion = float((codec.decode(codec.encode(vectors)) - vectors).square().sum(1).mean())
        assert distortion == pytest.approx(published, rel=0.004, abs=7e-5)
        lower, upper = distortion_bounds(bits)
        assert (lower < distortion < upper) == ((library, dim) != (TURBOKV, 256))


@both_paths
@pytest.mark.parametrize(
    ("library", "dim", "bits", "dtype"),
    [
        *((None, dim, bits, torch.float32) for bits, dim in enumerate([64, 3, 61, 80, 20, 37, 9, 5], 1)),
        (None, 512, 4, torch.bfloat16),
        (None, 576, 2, torch.float16),
        (FUSED, 256, 3, torch.bfloat16),
        (FUSED, 8, 3, torch.float16),
        (TURBOKV, 96, 2, torch.bfloat16),
        (TURBOKV, 256, 4, torch.float16),
    ],
)
def test_kernels_agree_with_the_reference(library, dim, bits, dtype, triton):
    vectors = (gaussian(2, 37, 2, dim, seed=dim) * gaussian(2, 37, 2, 1).mul(2).exp()).to(DEVICE, dtype)
    vectors = vectors.transpose(1, 2)
    codec = make_codec(vectors, bits, library=library, triton=triton)
    records = codec.encode(vectors)
    rows, stored = vectors.double().reshape(-1, dim).cpu().numpy(), records.flatten(0, 2).cpu().numpy()
    assert reference.count_wrong_records(codec.quantizer, rows, stored) == 0
    width = codec.quantizer.index_bytes
    assert (stored == reference.encode(codec.quantizer, rows))[:, :width].all(1).mean() > 0.95
    decoded = torch.from_numpy(reference.decode(codec.quantizer, stored)).view(vectors.shape)
    assert relative_rows(codec.decode(records), decoded) < 1e-5
    assert relative_rows(codec.decode(records[:, :, 5:], dtype), decoded[:, :, 5:]) < 2**-7
    for heads, count in ((2, 1), (6, 7)):
        queries = gaussian(2, heads, count, dim, seed=1) * 1e6
        expected = queries.double() @ decoded[:, :, :33].repeat_interleave(heads // 2, 1).mT * 0.5
        assert relative_rows(codec.scores(queries.to(DEVICE), records[:, :, :33], 0.5), expected) < 1e-4


def test_the_reference_notices_a_wrong_index_and_a_wrong_norm():
    quantizer, vectors = make_quantizer(64, 4), gaussian(8, 64).numpy()
    records = reference.encode(quantizer, vectors)
    records[1, 5] ^= 0x10
    records[6, -2] ^= 1
    assert reference.count_wrong_records(quantizer, vectors, records) == 2


@pytest.mark.parametrize(
    ("bits", "squared_error", "product_error"), [(2, 0.556, 0.57), (3, 0.179, 0.177), (4, 0.052, 0.052)]
)
def test_paper_mode_is_unbiased(bits, squared_error, product_error):
    keys, queries = unit_vectors(8000, 128), unit_vectors(8000, 128, seed=1)
    codec = make_codec(keys, bits, "paper")
    assert codec.record_bytes == 128 * bits // 8 + 8
    decoded = codec.decode(codec.encode(keys))
    assert float((decoded * keys).sum(1).mean()) == pytest.approx(1, abs=0.01)
    assert float((decoded - keys).square().sum(1).mean()) == pytest.approx(squared_error, rel=0.04)
    found = 128 * float(((decoded - keys) * queries).sum(1).square().mean())
    assert found == pytest.approx(product_error, rel=0.07)


def test_paper_mode_follows_its_formula():
    keys = gaussian(20, 48) * 7
    norms = keys.double().norm(dim=1, keepdim=True).numpy()
    units, levels = keys.numpy() / norms, make_quantizer(48, 2, 5)
    coarse = reference.decode(levels, reference.encode(levels, units))
    sketch = np.random.default_rng(1005).standard_normal((48, 48)).astype(np.float32)
    gain = math.sqrt(math.pi / 2) / 48 * np.linalg.norm(units - coarse, axis=1, keepdims=True)
    expected = norms * (coarse + gain * np.sign((units - coarse) @ sketch.T) @ sketch)
    codec = make_codec(keys, 3, "paper", seed=5)
    assert relative_rows(codec.decode(codec.encode(keys)), expected) < 1e-5


@both_paths
@pytest.mark.parametrize(("mode", "outliers"), [("paper", []), ("mixed", [7]), ("mixed", [0, 9, 30, 63])])
def test_composed_modes_score_what_they_decode(mode, outliers, triton):
    keys, queries = gaussian(1, 2, 40, 64).to(DEVICE), gaussian(1, 4, 3, 64, seed=1).to(DEVICE)
    keys[..., outliers] *= 30
    codec = make_codec(keys, 3, mode, triton=triton)
    records = codec.encode(keys)
    decoded = codec.decode(records)
    assert relative_rows(decoded, make_codec(keys, 3, mode, triton=False).decode(records)) < 1e-5
    assert relative_rows(codec.scores(queries, records), queries @ decoded.repeat_interleave(2, 1).mT) < 1e-4
    if mode == "mixed":
        plain = make_codec(keys, 3)
        assert codec.outliers.tolist() == outliers
        assert (decoded - keys).norm() < 0.4 * (plain.decode(plain.encode(keys)) - keys).norm()


def test_outliers_are_at_most_a_quarter_and_none_among_zeros():
    vectors = gaussian(500, 16)
    assert not isinstance(make_codec(vectors, 4, "mixed"), MixedCodec)
    vectors[:, :6] *= torch.tensor([10.0, 60, 20, 50, 40, 30])
    assert find_outliers(vectors).tolist() == [1, 3, 4, 5]
    vectors[:, 6:] = 0
    assert find_outliers(vectors).tolist() == []


@both_paths
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_vectors(triton):
    vectors = gaussian(3, 64).half().to(DEVICE)
    vectors[0], vectors[1, 3] = 30_000, math.nan
    codec = make_codec(vectors, 4, library=TURBOKV, triton=triton)
    decoded = codec.decode(codec.encode(vectors))
    assert decoded.isfinite().all(1).tolist() == [True, False, True]
    assert codec.decode(codec.encode(vectors[:0])).shape == (0, 64)


def test_autocast_and_gradients_do_not_change_the_bytes():
    vectors = gaussian(50, 64)
    codec = make_codec(vectors, 4)
    with torch.autocast("cpu", torch.bfloat16):
        records = codec.encode(vectors.clone().requires_grad_())
    assert torch.equal(records, codec.encode(vectors))


@pytest.mark.parametrize(
    ("dim", "arguments", "message"),
    [
        (64, {"bits": 9}, "not 9"),
        (64, {"bits": 3, "library": TURBOKV}, "takes 2, 4 bits"),
        (80, {"bits": 4, "library": FUSED}, "power of two"),
        (6, {"bits": 2, "library": TURBOKV}, "whole bytes"),
        (64, {"bits": 4, "mode": "qjl"}, "the mode must be"),
        (64, {"bits": 4, "mode": "paper", "library": FUSED}, "only the mode"),
        (64, {"bits": 4, "library": "vllm"}, "the library must be"),
        (5000, {"bits": 4}, "2 to 4096"),
    ],
)
def test_impossible_codes_are_refused(dim, arguments, message):
    with pytest.raises(WeighbridgeError, match=message):
        make_codec(torch.ones(1, dim), **arguments)


def test_misshapen_tensors_never_reach_a_kernel():
    codec = make_codec(torch.ones(1, 64), 4)
    with pytest.raises(ValueError, match="64 channels"):
        codec.encode(torch.ones(2, 32))
    with pytest.raises(ValueError, match="36 bytes"):
        codec.decode(torch.zeros(2, 34, dtype=torch.uint8))
    with pytest.raises(ValueError, match="do not fit"):
        codec.scores(torch.ones(1, 3, 1, 64), torch.zeros(1, 2, 5, 36, dtype=torch.uint8))


@pytest.mark.gpu
def test_many_programs_at_once_and_a_misaligned_input():
    flat = gaussian(20_001 * 128 + 1).to(DEVICE, torch.bfloat16)
    codec = make_codec(flat[:128], 4, library=FUSED)
    assert codec.kernels(DEVICE).name == "triton"
    for vectors in (flat[:-1].view(-1, 128), flat[1:].view(-1, 128)):
        records = codec.encode(vectors)
        stored = records.cpu().numpy()
        assert reference.count_wrong_records(codec.quantizer, vectors.float().cpu().numpy(), stored) == 0
        assert relative_rows(codec.decode(records), reference.decode(codec.quantizer, stored)) < 1e-5
