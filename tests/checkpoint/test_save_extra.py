"""`extra` comes back with its values and its types."""

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler

from tests.checkpoint.runs import Run, assert_same
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)


def test_every_kind_of_value(tmp_path):
    extra = {
        "plain": [None, True, 2**100, -0.0, 0.1, "é\udc80", [], {}, {"tensor": "not one"}],
        "numbers": (float("inf"), float("-inf"), float("nan"), 1 - 2j),
        (1, "key"): {3: "three", None: b"\x00\xff", 2.5: bytearray(b"a")},
        "containers": [Counter({4: 2}), OrderedDict(b=1, a=2), {1}, frozenset([(2,)])],
        "more": [defaultdict(list, a=[1]), deque([torch.ones(1)], maxlen=3), Path("a/b")],
        "numpy": [np.float32(0.1), np.float64(0.1), np.bool(True), np.eye(2, dtype=np.uint16).T],
        "generator": np.random.default_rng(0).bit_generator.state,
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
        "tensors": (torch.arange(6.0).view(2, 3).t()[1:].bfloat16(), torch.empty(0, 2)),
        "scalars": {0: torch.tensor(True), 1: torch.tensor(1j).conj()},
    }
    run = Run()
    run.save(tmp_path, extra=extra)
    assert repr(run.load(tmp_path)) == repr(extra)


def test_the_first_ranks_is_saved_and_tensors_come_back_on_the_cpu(tmp_path):
    run = Run()
    run.save(tmp_path, extra=object() if dist.get_rank() else torch.ones(2, device=DEVICE))
    torch.testing.assert_close(run.load(tmp_path), torch.ones(2))


def test_a_scheduler_and_a_scaler_go_on(tmp_path):
    def start():
        run = Run()
        parts = [
            lr_scheduler.LambdaLR(run.optimizer, lambda step: np.cos(step / 5)),
            lr_scheduler.MultiStepLR(run.optimizer, [1, 3]),
        ]
        return run, lr_scheduler.SequentialLR(run.optimizer, parts, [2])

    def train(run, scheduler, steps):
        for step in steps:
            run.train([step])
            scheduler.step()
        return run.state()

    first, second = start(), start()
    train(*first, [0])
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0).state_dict()
    first[0].save(tmp_path, extra={"scheduler": first[1].state_dict(), "scaler": scaler})
    extra = second[0].load(tmp_path)
    assert extra["scaler"] == scaler
    second[1].load_state_dict(extra["scheduler"])
    assert_same(train(*second, range(1, 6)), train(*first, range(1, 6)))


def test_what_would_need_a_pickle_is_refused(tmp_path):
    run, loop = Run(), []
    loop.append(loop)
    for extra in (loop, np.array([None]), defaultdict(lambda: 0), torch.ones(1).max(0), print):
        with pytest.raises(TypeError, match=r"^extra "):
            run.save(tmp_path, extra=extra)
