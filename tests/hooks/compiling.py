"""Models to compile, a backend that counts graphs, and a short training run."""

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from tests.models import VOCABULARY, Block, Stack, loss_of, rows, task_loss
from tests.pool import DEVICE

WIDTH = 32
DEPTH = 10  # Dynamo gives up on a function after eight compilations.

# `aot_eager` runs the same kernels as eager code, so the bits are equal. Some of a GPU's kernels
# add up in any order, however, and differ from run to run.
TOLERANCE = 0 if DEVICE == "cpu" else 0.01


class Backend:
    """Counts graphs and their runs. `aot_eager` traces as Inductor does, and compiles no kernel."""

    def __init__(self, name="aot_eager"):
        self.name = name
        torch.compiler.reset()
        counters.clear()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend(self.name)(graph, inputs)
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run

    def in_place(self, blocks):
        for block in blocks:
            block.compile(backend=self, fullgraph=True)

    def wrap(self, blocks):
        for index, block in enumerate(blocks):
            blocks[index] = torch.compile(block, backend=self, fullgraph=True)


def stack(block=lambda: Block(WIDTH, 64), depth=DEPTH, width=WIDTH):
    torch.manual_seed(0)
    return Stack(*(block() for _ in range(depth)), width=width).to(DEVICE)


def llama(depth=DEPTH):
    import transformers as hf

    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **sizes)
    return hf.LlamaForCausalLM(config).to(DEVICE)


def stack_loss(model, step):
    return loss_of(model(rows(step, dist.get_rank(), WIDTH)))


def llama_loss(model, step):
    return task_loss("llama", model, step, dist.get_rank())


def train(model, loss=stack_loss, steps=2):
    """Each step's loss and gradients."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), []
    for step in range(steps):
        value = loss(model, step)
        value.backward()
        seen += [value, *(p.grad.to_local() for p in model.parameters() if p.requires_grad)]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= TOLERANCE * theirs.norm()
