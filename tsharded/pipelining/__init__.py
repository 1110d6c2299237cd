"""Sharded stages for the schedules of `torch.distributed.pipelining`."""

from tsharded.pipelining.stage import PipelineStage

__all__ = ["PipelineStage"]
