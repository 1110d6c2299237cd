"""Counts the all-reduces between replicas."""

from unittest import mock

from tsharded.hsdp import ReplicaAllReduceWork


def counting_averages():
    launch = ReplicaAllReduceWork.launch
    return mock.patch.object(ReplicaAllReduceWork, "launch", autospec=True, side_effect=launch)
