"""`tw.reduce` on torch tensors: kinds, gradients and devices."""

import pytest
import torch

import thinwire as tw

IN_TORCH = {
    "sum": lambda x: x.sum(0),
    "prod": lambda x: x.prod(0),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "asum": lambda x: x.abs().sum(0),
    "amax": lambda x: x.abs().amax(0),
    "amin": lambda x: x.abs().amin(0),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16])
def test_a_tensor_gives_a_tensor(dtype):
    x = torch.tensor([[1, -2], [-3, 4]], dtype=dtype)
    torch.testing.assert_close(tw.reduce(x.T, "asum", 1), torch.tensor([4, 6], dtype=dtype))
    torch.testing.assert_close(tw.reduce(x, "min"), torch.tensor(-3, dtype=dtype))


def test_dtype_and_out_may_be_torchs():
    x, out = torch.full((2, 3), 100, dtype=torch.int8), torch.zeros(3, 2, dtype=torch.int64)
    torch.testing.assert_close(tw.reduce(x, "sum", 0, dtype=torch.int64), x.sum(0))
    tw.reduce(x, "sum", 0, out=out[:, 1])
    assert out.tolist() == [[0, 200]] * 3


@pytest.mark.parametrize("op", IN_TORCH)
def test_gradients_flow_and_leave_the_value_alone(op):
    x = normal(9, 5, 4).requires_grad_()
    result = tw.reduce(x, op, axis=(1, 0), keepdims=True)
    assert torch.equal(result, tw.reduce(x.detach(), op, axis=(1, 0), keepdims=True))
    expected = IN_TORCH[op](x.flatten(0, 1)).reshape(1, 1, 4)
    weights = normal(1, 1, 4)
    gradients = [torch.autograd.grad(each, x, weights) for each in (result, expected)]
    torch.testing.assert_close(*gradients)


def test_out_is_refused_only_while_a_gradient_is_recorded():
    x, out = torch.ones(100, dtype=torch.float64, requires_grad=True), normal()
    with pytest.raises(ValueError, match="out cannot record the gradient"):
        tw.reduce(x, "sum", out=out)
    with torch.no_grad():
        assert tw.reduce(x, "sum", out=out) == 100


@pytest.mark.parametrize("op", IN_TORCH)
@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [((2, 3, 4), (0, 2), (3,)), ((2, 3), (), (2, 3)), ((0, 3), 0, (3,)), ((), None, ())],
)
def test_floats_stay_on_their_device(op, shape, axis, expected):
    # A meta tensor has no data, so a trip through the host would fail.
    result = tw.reduce(torch.empty(shape, device="meta"), op, axis, dtype="bfloat16")
    assert (result.device.type, result.dtype, result.shape) == ("meta", torch.bfloat16, expected)
