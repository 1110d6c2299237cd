"""Counts the all-reduces between replicas."""

from unittest import mock

from tsharded.hybrid.average import Average


def counting_averages():
    return mock.patch.object(Average, "reduce", autospec=True, side_effect=Average.reduce)
