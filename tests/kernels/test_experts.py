"""The experts' kernels equal their twins, at sizes that fill no tile."""

import pytest
import torch

from tests.pool import DEVICE
from tsharded_kernels.experts.clear import CLEAR_UNUSED
from tsharded_kernels.experts.gate import GATE_ROWS, GATE_ROWS_BACKWARD, Gate
from tsharded_kernels.experts.permute import COMBINE_ROWS, PAIR_DOTS, SPREAD_TOKENS
from tsharded_kernels.experts.sort import SORT_PAIRS
from tsharded_kernels.fused.gated import Activation

pytestmark = pytest.mark.cuda

GATES = {
    "swiglu": Gate(Activation.SILU),
    "no up": Gate(Activation.RELU_SQUARED, has_up=False),
    "gpt-oss": Gate(Activation.SILU, interleaved=True, limit=1.5, sharpness=1.702, offset=1.0),
    "capped value": Gate(Activation.GELU_TANH, limit=0.5, limits_value=True),
}


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def choices(tokens, top_k, experts):
    """Expert 1 gets no token, and a token may choose an expert twice."""
    torch.manual_seed(0)
    index = torch.randint(experts, (tokens, top_k))
    return index.masked_fill(index == 1, 0).to(DEVICE)


def assert_like_twin(operation, *arguments, **tolerances):
    torch.testing.assert_close(
        operation.launcher(*arguments), operation.twin(*arguments), **tolerances
    )


@pytest.mark.parametrize("sizes", [(0, 2, 4), (1, 1, 1), (101, 3, 37), (128, 1, 2)])
def test_the_sort_is_stable(sizes):
    assert_like_twin(SORT_PAIRS, choices(*sizes), sizes[-1])
    assert_like_twin(SORT_PAIRS, choices(*sizes).int().t().contiguous().t(), sizes[-1])


@pytest.mark.parametrize("wrong", [-1, 4, 2**32])
def test_an_expert_that_does_not_exist_is_not_counted(wrong):
    index = choices(9, 2, 4)
    index[3, 1] = wrong
    for sort in (SORT_PAIRS.launcher, SORT_PAIRS.twin):
        assert sort(index, 4).ends[-1] == 17


@pytest.mark.parametrize(
    ("tokens", "top_k", "width", "dtype"),
    [
        (11, 3, 520, torch.bfloat16),
        (5, 1, 7, torch.float32),
        (3, 8, 1040, torch.float16),
        (0, 2, 8, torch.bfloat16),
    ],
)
def test_tokens_move_to_their_rows_and_back(tokens, top_k, width, dtype):
    sorting = SORT_PAIRS.twin(choices(tokens, top_k, 5), 5)
    x = noise(tokens, width, dtype=dtype)
    rows = noise(tokens * top_k, width, dtype=dtype)
    for weights in (None, noise(tokens, top_k, dtype=torch.float32)):
        assert_like_twin(SPREAD_TOKENS, x, sorting, weights, rtol=0, atol=0)
        assert_like_twin(COMBINE_ROWS, rows, sorting, weights)
    assert_like_twin(PAIR_DOTS, x, rows, sorting, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_gate_and_its_gradients(name, has_bias):
    gate = GATES[name]
    sorting = SORT_PAIRS.twin(choices(7, 3, 5), 5)
    hidden = noise(21, 264 * (2 if gate.has_up else 1))
    hidden[0, :2] = gate.limit or 0  # At the limit, the gradient still passes.
    bias = noise(5, hidden.shape[1]) if has_bias else None
    weights = noise(7, 3, dtype=torch.float32 if has_bias else torch.bfloat16)
    inputs = hidden, bias, sorting, weights, gate
    assert_like_twin(GATE_ROWS, *inputs)
    assert_like_twin(GATE_ROWS_BACKWARD, noise(21, 264), *inputs, has_bias, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", GATES)
def test_the_twins_backward_is_the_derivative_of_its_forward(name):
    gate = GATES[name]
    hidden = noise(9, 32, dtype=torch.float32).requires_grad_()
    grad = noise(9, gate.width_after(hidden), dtype=torch.float32)
    (expected,) = torch.autograd.grad(gate(hidden), hidden, grad)
    torch.testing.assert_close(gate.backward(grad, hidden.detach()), expected)


@pytest.mark.parametrize("name", GATES)
def test_no_limit_hides_a_nan(name):
    gate = GATES[name]
    sorting = SORT_PAIRS.twin(choices(16, 1, 1), 1)
    hidden = noise(16, 16).fill_diagonal_(torch.nan)
    product = GATE_ROWS.launcher(hidden, None, sorting, noise(16, 1), gate)
    assert product.isnan().any(1).all()


def test_only_the_gradients_of_unused_experts_are_cleared():
    sorting = SORT_PAIRS.twin(torch.tensor([[1], [3]], device=DEVICE), 5)
    for clear in (CLEAR_UNUSED.launcher, CLEAR_UNUSED.twin):
        grad = torch.full((5, 67, 1000), torch.nan, dtype=torch.bfloat16, device=DEVICE)
        clear(grad, sorting)
        assert grad[1::2].isnan().all()
        assert not grad[::2].any()


def test_a_tensor_of_the_wrong_shape_is_refused_before_a_kernel_reads_it():
    sorting = SORT_PAIRS.twin(choices(4, 2, 3), 3)
    with pytest.raises(ValueError, match=r"the rows must have the shape \[8, 16\], not \[7, 16\]"):
        COMBINE_ROWS.launcher(noise(7, 16), sorting, None)
    with pytest.raises(ValueError, match=r"the bias must have the shape \[3, 16\]"):
        GATE_ROWS.launcher(noise(8, 16), noise(2, 16), sorting, noise(4, 2), GATES["swiglu"])
