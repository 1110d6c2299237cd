"""Ways to use autograd. Each takes a `Stack` and a `Batch`, and leaves gradients."""

import contextlib
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.models import loss_of
from tests.parity import plain_step


def two_forwards_one_backward(model, batch):
    (loss_of(model(batch.x)) * loss_of(model(-batch.x))).backward()


def backwards_in_the_order_of_their_forwards(model, batch):
    for loss in [loss_of(model(batch.x)), loss_of(model(2 * batch.x))]:
        loss.backward()


def microbatches(model, batch):
    for part in batch.x.chunk(2):
        loss_of(model(part)).backward()


def retained_graph(model, batch):
    output = model(batch.x)
    loss_of(output).backward(retain_graph=True)
    output.sin().mean().backward()


def forwards_that_lead_nowhere(model, batch):
    model(batch.x)
    loss = loss_of(model(batch.x))
    with torch.no_grad():
        model(batch.x + 1)
    with torch.inference_mode():
        model(batch.x + 2)
    loss.backward()


def inference_mode_first(model, batch):
    with torch.inference_mode():
        model(batch.x)
    plain_step(model, batch)


def gradient_penalty(model, batch):
    x = batch.x.requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (loss_of(output) + slope.square().mean()).backward()


def adversarial_input(model, batch):
    x = batch.x.requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(model(x)), x)
    loss_of(model(x.detach() + slope)).backward()


def some_inputs_only(model, batch):
    loss_of(model(batch.x)).backward(inputs=[model.blocks[1].up.weight, model.head.bias])


def order_changes_and_repeats(model, batch):
    order = [[0, 1, 2], [2, 0, 0, 1, 0], [1]][batch.step]
    loss_of(model(batch.x, order)).backward()


def branches(model, batch):
    loss_of(model(batch.x, call=lambda block, x: block(x) * block(x.detach()).tanh())).backward()


def discarded_output(model, batch):
    call = lambda block, x: (block(x), x)[block is model.blocks[1]]  # noqa: E731
    loss_of(model(batch.x, call=call)).backward()


def output_changed_in_place(model, batch):
    loss_of(model(batch.x, call=lambda block, x: block(x).mul_(0.5))).backward()


def submodules_on_their_own(model, batch):
    hidden = model.blocks[2].norm(model.blocks[0](batch.x))
    loss_of(model.head(model.blocks[1].forward(hidden))).backward()


def feature_taken_by_a_hook(model, batch):
    taken = []
    with model.blocks[1].up.register_forward_hook(lambda module, args, out: taken.append(out)):
        model(batch.x)
    loss_of(taken[0]).backward()


def checkpointed_blocks(model, batch, reentrant):
    loss_of(model(batch.x, call=partial(checkpoint, use_reentrant=reentrant))).backward()


def checkpointed_model(model, batch, reentrant):
    loss_of(checkpoint(model, batch.x.requires_grad_(), use_reentrant=reentrant)).backward()


def saved_on_the_host(model, batch):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(batch.x))
    loss.backward()


def fused_loss_inside_gathered(model, batch):
    hidden = model.blocks[0](batch.x)
    is_sharded = hasattr(model.head.weight, "placements")
    with tsharded.gathered(model.head) if is_sharded else contextlib.nullcontext():
        loss = loss_of(hidden @ model.head.weight.t())
    loss.backward()


USES = {
    use.__name__: use
    for use in (
        *(two_forwards_one_backward, backwards_in_the_order_of_their_forwards, microbatches),
        *(retained_graph, forwards_that_lead_nowhere, inference_mode_first, gradient_penalty),
        *(adversarial_input, some_inputs_only, order_changes_and_repeats, branches),
        *(discarded_output, output_changed_in_place, submodules_on_their_own),
        *(feature_taken_by_a_hook, saved_on_the_host, fused_loss_inside_gathered),
    )
} | {
    f"{use.__name__}_{kind}": partial(use, reentrant=kind == "reentrant")
    for use in (checkpointed_blocks, checkpointed_model)
    for kind in ("reentrant", "saving")
}
