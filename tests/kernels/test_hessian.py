import pytest
import torch

from weighbridge.kernels.hessian import Hessian


def assert_agrees_with_float64(found, inputs):
    rows = inputs.reshape(-1, inputs.shape[-1]).double()
    exact = rows.T @ rows
    sizes = exact.diagonal().sqrt()
    assert ((found - exact).abs() / (sizes[:, None] * sizes)).triu().max() < 3e-5


def uneven_inputs(tokens, width, dtype):
    generator = torch.Generator().manual_seed(width)
    scales = torch.randn(width, generator=generator).exp()
    return (torch.randn(tokens, width, generator=generator) * scales + 0.5).to(dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(3, 8), (9001, 200), (333, 1160)])
def test_batches_add_up_to_the_float64_hessian(device, dtype, tokens, width):
    inputs = uneven_inputs(tokens, width, dtype).to(device)
    hessian = Hessian(width, inputs.device)
    for batch in (inputs[:2], inputs[None, 2:], inputs[:0]):
        hessian.add(batch)
    mean = hessian.mean()
    assert hessian.tokens == tokens and mean.equal(mean.T)
    assert_agrees_with_float64(mean * tokens, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_triton_kernel_adds_to_what_is_there(dtype):
    pytest.importorskip("triton")
    from weighbridge.kernels.triton.hessian import add_gram

    inputs = uneven_inputs(70, 300, dtype).to("cuda" if torch.cuda.is_available() else "cpu")
    total = torch.zeros(300, 300, device=inputs.device)
    for batch in inputs.split(45):
        add_gram(total, batch)
    assert_agrees_with_float64(total, inputs)


def test_inputs_of_another_width_are_refused():
    with pytest.raises(ValueError, match="expected"):
        Hessian(8, torch.device("cpu")).add(torch.zeros(2, 16))
