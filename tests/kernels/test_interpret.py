"""People set TRITON_INTERPRET to debug a run, so it must still train."""

import json

import pytest
import torch

from tests.fp8.support import needs_fp8
from tests.pool import DEVICE
from tests.programs import output_of

PROGRAM = """
import json, torch, tsharded
from tests.fp8.support import WIDTH
from tests.models import Block, Stack, loss_of, rows
from tests.pool import DEVICE

def losses(kernels, precision, state):
    torch.manual_seed(0)
    model = Stack(Block(WIDTH, 32), width=WIDTH).to(DEVICE)
    tsharded.shard(model, precision=precision, kernels=kernels)
    optimizer = tsharded.AdamW(model.parameters(), 0.01, max_grad_norm=1.0, state=state)
    loss_of(model(rows(width=WIDTH))).backward()
    optimizer.step()
    return [optimizer.grad_norm.item(), loss_of(model(rows(width=WIDTH))).item()]

jobs = [("bf16", "fp32"), ("fp8", "8bit")]
print(json.dumps([[losses(kernels, *job) for job in jobs] for kernels in ("triton", "torch")]))
"""

ON_A_GPU = """
from tsharded_kernels.optim.grad_norm import sum_squares
x = rows()
try:
    sum_squares([x], x.device)
except RuntimeError as error:
    print(error)
"""


@needs_fp8
@pytest.mark.cuda
def test_a_run_trains_under_triton_interpret():
    program = PROGRAM + (ON_A_GPU if DEVICE == "cuda" else "print()")
    *_, results, refusal = output_of("-c", program, TRITON_INTERPRET="1").splitlines()
    asked_for_triton, twins = torch.tensor(json.loads(results))
    torch.testing.assert_close(asked_for_triton, twins, rtol=1e-3, atol=0)
    # A real GPU's memory is out of the interpreter's reach, though a simulated one's is not.
    assert ("cannot run on a GPU under TRITON_INTERPRET" in refusal) == (DEVICE == "cuda")
