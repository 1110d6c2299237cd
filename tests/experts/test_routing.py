"""Spreading and combining tokens equals a loop over the experts, to any order of derivative."""

import pytest
import torch

from tests.pool import DEVICE
from tsharded.experts.routing import combine, sort_by_expert, spread
from tsharded_kernels.registry import select_kernels

EXPERTS = 5


@pytest.mark.cuda
@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [9, 0])
def test_values_and_two_orders_of_gradient(kernels, dtype, count):
    kernels = select_kernels(kernels, torch.device(DEVICE))
    torch.manual_seed(0)
    index = torch.randint(EXPERTS - 1, (count, 3)).to(DEVICE)
    tokens = torch.randn(count, 12, dtype=dtype).to(DEVICE).requires_grad_()
    weights = torch.rand(count, 3, dtype=dtype).to(DEVICE).requires_grad_()

    def sorted_way():
        sorting = sort_by_expert(index, EXPERTS, kernels)
        assert sorting.counts.tolist() == [int((index == each).sum()) for each in range(EXPERTS)]
        rows = (spread(tokens, sorting, kernels) * (1 + sorting.experts[:, None])).sin()
        return combine(rows, sorting, weights, kernels)

    def plain_way():
        return sum(weights[:, [k]] * (tokens * (1 + index[:, [k]])).sin() for k in range(3))

    def results(forward):
        output = forward()
        loss = output.square().sum()
        first = torch.autograd.grad(loss, [tokens, weights], retain_graph=True)
        again = torch.autograd.grad(loss, [tokens, weights], create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in again), [tokens, weights])
        return output, first, second

    torch.testing.assert_close(results(sorted_way), results(plain_way), rtol=1e-4, atol=1e-4)


@pytest.mark.cpu
def test_an_expert_that_does_not_exist_is_an_error():
    with pytest.raises(RuntimeError, match="an expert that is not between 0 and 4"):
        sort_by_expert(torch.tensor([[0, EXPERTS]]), EXPERTS)
