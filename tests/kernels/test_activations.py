from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.arguments import parse_activations
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP8_DYNAMIC, FP8_STATIC, INT8_DYNAMIC, NVFP4_ACTIVATIONS
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor, StaticScale
from weighbridge.kernels.activations import ActivationQuantizer

PRESETS = ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8")
ARGUMENTS = {name: preset_name_to_scheme(name, ["Linear"]).input_activations for name in PRESETS} | {
    "asymmetric": QuantizationArgs(num_bits=8, strategy="token", dynamic=True, symmetric=False),
    "static-asymmetric": QuantizationArgs(num_bits=8, strategy="tensor", symmetric=False),
    "int4-tensor": QuantizationArgs(num_bits=4, strategy="tensor", dynamic=True),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_rounding_is_that_of_compressed_tensors(name):
    arguments = ARGUMENTS[name]
    scheme = parse_activations(
        Settings(arguments.model_dump(mode="json"), "config.json", "input_activations")
    )
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) ** 3
    static = divisor = None
    if scheme.granularity == "group" and scheme.static:
        static, divisor = StaticScale(Factor.of(90, divides=True)), torch.tensor([90.0])
    if arguments.dynamic:
        scale, zero = compute_dynamic_scales_and_zp(values, arguments, None, divisor)
    else:
        scale, zero = torch.tensor([0.07]), torch.tensor([0 if scheme.symmetric else -9])
        static = StaticScale(Factor.of(0.07), None if scheme.symmetric else InMemory("I8", [-9]))
    expected = fake_quantize(values, scale, zero, arguments, global_scale=divisor)
    torch.testing.assert_close(
        ActivationQuantizer(scheme, static, 256, "layer")(values), expected, rtol=1e-6, atol=0
    )


def test_fp4_ties_go_to_the_even_code():
    quantizer = ActivationQuantizer(NVFP4_ACTIVATIONS, StaticScale(Factor.of(1)), 8, "layer")
    rounded = quantizer(torch.tensor([[0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5, 6]]))
    assert rounded.tolist() == [[0, 1, 1, -2, 2, 4, 4, 6]]


@pytest.mark.parametrize("scheme", [FP8_DYNAMIC, replace(INT8_DYNAMIC, symmetric=False)], ids=str)
def test_a_token_of_zeros_stays_zero(scheme):
    assert not ActivationQuantizer(scheme, None, 8, "layer")(torch.zeros(1, 8)).any()


def test_a_missing_scale_is_never_guessed():
    with pytest.raises(UnsupportedError, match=r"layer: .* holds no scale"):
        ActivationQuantizer(FP8_STATIC, None, 8, "layer")
