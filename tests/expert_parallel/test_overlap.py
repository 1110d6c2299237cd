"""What is on its way while the experts compute."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.expert_parallel.support import learn, mixture
from tests.parity import Batch, sharded
from tsharded.expert_parallel.dispatch import DispatchingForward
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.transfer import GatherJob

LAYERS = 3


def in_flight_while_experts_compute():
    """For each half of each layer, in forward and in backward: the exchanges and the gathers."""
    model = mixture("mixtral", num_hidden_layers=LAYERS)
    sharded(model, units=list(model.model.layers), expert_parallel=2)
    learn(model, Batch(0, dist.get_rank()))
    seen = []
    exchanges = []
    launch, wait, compute = Runtime.launch_beside, Runtime.wait_for, DispatchingForward._compute

    def launching(runtime, stream, work):
        exchanges.append(event := launch(runtime, stream, work))
        launching.runtime = runtime
        return event

    def waiting(runtime, event):
        exchanges[:] = [each for each in exchanges if each is not event]
        wait(runtime, event)

    def note(*_):
        jobs = [job for _, job in launching.runtime._works if isinstance(job, GatherJob)]
        seen.append((len(exchanges), {job.layout.path.removeprefix("model.") for job in jobs}))

    def computing(*arguments):
        note()
        results = compute(*arguments)
        results.register_hook(note)
        return results

    with (
        mock.patch.object(Runtime, "launch_beside", launching),
        mock.patch.object(Runtime, "wait_for", waiting),
        mock.patch.object(DispatchingForward, "_compute", computing),
    ):
        learn(model, Batch(1, dist.get_rank()))
    return seen


@pytest.mark.ranks(4)
def test_the_other_half_and_the_next_layers_weights_travel_meanwhile():
    seen = in_flight_while_experts_compute()
    assert len(seen) == 4 * LAYERS
    assert all(exchanges for exchanges, _ in seen)
    next_layers = [1, 2, None, 1, 0, None]
    for (_, gathers), layer in zip(seen[::2], next_layers, strict=True):
        expected = set() if layer is None else {f"layers.{layer}", f"layers.{layer}.mlp.experts"}
        assert gathers == expected


@pytest.mark.ranks(2)
def test_a_rank_without_tokens_takes_part():
    model = sharded(mixture("mixtral"), units="auto", expert_parallel=2)
    reference = mixture("mixtral")
    outputs = []
    for each in (model, reference):
        torch.manual_seed(0)
        count = dist.get_rank()  # One token makes an empty half too.
        device = reference.device
        chosen = torch.tensor([[1, 6]] * count, dtype=torch.int64, device=device).view(count, 2)
        tokens = torch.randn(count, 32).to(device)
        experts = each.model.layers[0].mlp.experts
        if count or each is model:
            outputs.append(experts(tokens, chosen, tokens[:, :2]))
    outputs[0].sum().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.to_local().any()
    torch.testing.assert_close(outputs[0], outputs[-1])
