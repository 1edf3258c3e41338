import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import weighbridge
from tests.support.fixtures import base_of, find
from tests.support.kernels import BOTH_SIDES, DEVICES, INT4, NVFP4, ROTORQUANT, checkpoint_of, relative_error
from tests.support.weights import random_weight
from weighbridge.inference.linear import PackedEmbedding, PackedLinear
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.scheme import INT8_DYNAMIC

GOLDEN = find("nvfp4/*.forward.safetensors")


def some_inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [INT4, BOTH_SIDES, ROTORQUANT], ids=str)
def test_a_layer_is_the_dense_one_with_its_effective_bias(scheme, device):
    checkpoint = checkpoint_of([scheme], bias=True, dtype="F32")
    ((name, weight),) = checkpoint.weights.items()
    stored, effective = (
        torch.tensor(tensor.read())
        for tensor in (checkpoint.tensors[f"{name}.bias"], checkpoint.effective_tensor(f"{name}.bias"))
    )
    for dtype in (torch.float32, torch.bfloat16):
        layer = PackedLinear(weight, stored, dtype=dtype, device=device)
        for shape in ((160,), (2, 3, 160), (20, 160)):
            inputs = some_inputs(*shape).to(dtype)
            found = layer(inputs.to(device))
            assert (found.dtype, found.shape) == (dtype, (*shape[:-1], 40))
            wanted = inputs.double() @ torch.tensor(checkpoint.dequantize(name)).T + effective
            assert relative_error(found, wanted) < 4 * torch.finfo(dtype).eps
        assert layer(torch.zeros(0, 160, dtype=dtype, device=device)).shape == (0, 40)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [INT4, BOTH_SIDES, ROTORQUANT], ids=str)
def test_an_embedding_gives_rows_of_the_dense_matrix(scheme, device):
    weight = random_weight(scheme, (40, 160))
    embedding = PackedEmbedding(weight, dtype=torch.float32, device=device)
    ids = torch.tensor([[39, 0, 9], [9, 9, 17]])
    assert relative_error(embedding(ids.to(device)), decode_reference(weight)[ids]) < 1e-6
    for outside in (-1, 40):
        with pytest.raises(IndexError, match="from 0 to 39"):
            embedding(torch.tensor([outside], device=device))


def test_a_layer_holds_little_more_than_its_files():
    weight = random_weight(NVFP4, (256, 1024))
    layer = PackedLinear(weight, dtype=torch.bfloat16)
    layer(some_inputs(20, 1024))
    assert sum(buffer.nbytes for buffer in layer.buffers()) < 1.02 * (
        weight.codes.tensor.nbytes + weight.scales.nbytes
    )


def test_a_copy_and_a_change_of_dtype_keep_the_weights():
    layer, inputs = PackedLinear(random_weight(NVFP4, (8, 64)), dtype=torch.float32), some_inputs(2, 64)
    before, twin = layer(inputs), copy.deepcopy(layer).half()
    layer.codes.zero_()
    assert twin.dtype == torch.float16
    assert torch.equal(twin(inputs), before)


@pytest.mark.gpu
def test_a_layer_moves_between_devices():
    layer, inputs = PackedLinear(random_weight(NVFP4, (8, 64)), dtype=torch.float32), some_inputs(2, 64)
    before = layer(inputs)
    assert relative_error(layer.cuda()(inputs.cuda()), before) < 1e-6
    with pytest.raises(ValueError, match="the inputs are on cpu"):
        layer(inputs)


@pytest.mark.parametrize("side", ["activations", "output_activations"])
def test_activation_quantization_can_be_turned_off(side):
    weight, inputs = random_weight(replace(INT4, **{side: INT8_DYNAMIC}), (40, 64)), some_inputs(4, 64)
    exact = inputs.double().numpy() @ decode_reference(weight).T
    assert 1e-3 < relative_error(PackedLinear(weight, dtype=torch.float32)(inputs), exact) < 2e-2
    assert (
        relative_error(PackedLinear(weight, dtype=torch.float32, quantize_activations=False)(inputs), exact)
        < 1e-6
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.name.split(".")[0])
def test_the_outputs_of_the_formats_own_layers_are_reproduced(path, device):
    golden, stem = load_file(path), path.name.split(".")[0]
    sources = find(f"nvfp4/{stem}.pt") + find(f"nvfp4/{stem}")
    assert sources
    for source in sources:
        for name, weight in weighbridge.open(source, base=base_of(source)).weights.items():
            inputs = golden[f"input.{weight.shape[1]}"].to(device)
            plain = PackedLinear(weight, dtype=torch.float32, device=device, quantize_activations=False)
            assert relative_error(plain(inputs[0].float()), golden[f"{name}.a16"]) < 2e-6
            if stem.startswith("wush"):
                found = PackedLinear(weight, dtype=inputs.dtype, device=device)(inputs).cpu()
                one_step = torch.finfo(inputs.dtype).eps
                torch.testing.assert_close(found, golden[f"{name}.a4"].to(found), rtol=one_step, atol=1e-7)
