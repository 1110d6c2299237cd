"""The bound on NCCL's channels to each peer."""

import os
from unittest import mock

import pytest
import torch

from tsharded._compat import _nccl_group
from tsharded.comm.nccl import VARIABLE
from tsharded.hosts import startup

pytestmark = pytest.mark.cpu


class Started(Exception):
    """Holds the variable as NCCL would find it."""


@pytest.mark.parametrize(
    ("variables", "line", "expected"),
    [
        ({}, f"#{VARIABLE}=4", "16"),
        ({VARIABLE: "32"}, "", "32"),
        ({}, f"{VARIABLE}=4", None),
        ({"WORLD_SIZE": "16"}, "", None),
    ],
    ids=["default", "environment", "file", "two nodes"],
)
def test_channels_are_bounded_unless_the_user_has_chosen(variables, line, expected, tmp_path):
    def start(*_, **__):
        raise Started(os.environ.get(VARIABLE))

    (tmp_path / "conf").write_text(f"NCCL_DEBUG=WARN\n{line}\n")
    launched = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}
    launched["NCCL_CONF_FILE"] = str(tmp_path / "conf")
    with (
        mock.patch.dict(os.environ, launched | variables, clear=True),
        mock.patch.object(startup.dist, "init_process_group", start),
        pytest.raises(Started) as started,
    ):
        startup._start_group("nccl")
    assert started.value.args == (expected,)


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="torch has no NCCL")
def test_the_calls_that_open_and_close_a_group_are_found_in_torchs_nccl():
    start, end = _nccl_group._group_functions()
    assert (start(), end()) == (0, 0)
