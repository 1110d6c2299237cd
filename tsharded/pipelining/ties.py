"""Weights that several stages of a pipeline hold, such as an embedding and its head.

Each stage has a copy. After a step's last backward the copies' gradients are summed, so every copy
gets the update that the one weight would get. The first stage's copy is the *leader*. The others
are *followers*: they start from its values, and do not count in the gradient norm.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from tsharded._compat import _autograd, _dtensor
from tsharded.comm.mesh import MeshAxis
from tsharded.hooks.module import runtimes_in
from tsharded.interop._transformers import declared_ties
from tsharded.params.param import ShardedParam, as_real
from tsharded.params.pipeline_stage import mark_follower

_CALLER = "pipelining.PipelineStage"


@dataclass(frozen=True)
class Copy:
    """What all stages know of one stage's parameter."""

    stage: int
    rank: int  # In the pipeline's group.
    names: tuple[str, ...]
    shape: tuple[int, ...]
    tp_placement: str
    dtype: torch.dtype
    trainable: bool
    is_embedding: bool


Tie = list[Copy]  # The leader first.


class _Evidence(NamedTuple):
    """What one rank knows that points to a tie."""

    checksums: dict[Copy, int]
    config_ties_embeddings: bool
    declared: dict[str, str]  # Pairs of names that a transformers model says are tied.


class Ties:
    """This rank's part in all of a pipeline's ties."""

    def __init__(
        self, stages: Mapping[int, nn.Module], axis: MeshAxis, given: Sequence[Sequence[str]] | None
    ) -> None:
        """Find the ties, and give each follower its leader's values. Every rank must call this.

        `stages` are this rank's, by their indices. `given` is the `tied` of `PipelineStage`.
        """
        self._axis = axis
        self._stages = stages
        self._own = dict(self._own_copies())
        self._summed = False  # Whether each copy's gradient holds the sum.
        reports = axis.all_gather_object((list(self._own), given))
        if any(theirs != given for _, theirs in reports):
            raise ValueError("the pipeline's stages got different `tied`. Give all the same.")
        copies = [copy for theirs, _ in reports for copy in theirs]
        copies.sort(key=lambda copy: copy.stage)
        ties = self._infer(copies) if given is None else [_named(names, copies) for names in given]
        ties = [tie for tie in ties if len(tie) > 1]
        for tie in ties:
            _check_alike(tie)
        self._ties = [tie for tie in ties if any(copy in self._own for copy in tie)]
        with _autograd.no_autograd():
            for tie in self._ties:
                self._follow_leader(tie)

    # Finding them

    def _own_copies(self) -> Iterator[tuple[Copy, ShardedParam]]:
        for index, stage in self._stages.items():
            names = defaultdict(list)
            for name, master in stage.named_parameters(remove_duplicate=False):
                names[id(master)].append(name)
            units = [unit for runtime in runtimes_in(stage, _CALLER) for unit in runtime.units]
            for param in (param for unit in units for param in unit.params):
                if id(param.master) in names:
                    copy = Copy(
                        stage=index,
                        rank=self._axis.rank,
                        names=tuple(names[id(param.master)]),
                        shape=tuple(param.master.shape),
                        tp_placement=str(param.split.placement) if param.split else "not split",
                        dtype=param.master.dtype,
                        trainable=param.master.requires_grad,
                        is_embedding=any(isinstance(m, nn.Embedding) for m, _ in param.places),
                    )
                    yield copy, param

    def _infer(self, copies: list[Copy]) -> list[Tie]:
        """Find an embedding's ties where the user has named none.

        Cutting a model into stages leaves no trace of a tie but equal values and the model's
        config. If those two disagree, either guess could train another model, so this raises.
        """
        shapes = {copy.shape for copy in copies if copy.is_embedding and copy.trainable}
        candidates = [copy for copy in copies if copy.shape in shapes and copy.trainable]
        if len({copy.stage for copy in candidates}) < 2:
            return []
        own_sums = {copy: self._checksum(copy) for copy in candidates if copy in self._own}
        own = _Evidence(own_sums, self._config_ties_embeddings(), self._declared())
        reports = self._axis.all_gather_object(own)
        sums = {copy: value for report in reports for copy, value in report.checksums.items()}

        by_name = {name: copy for copy in candidates for name in copy.names}
        for report in reports:
            for names in report.declared.items():
                pair = [by_name[name] for name in names if name in by_name]
                if len({sums[copy] for copy in pair}) > 1 and pair[0].stage != pair[1].stage:
                    reason = "are tied in the model's config, but their values differ"
                    raise _ambiguous(pair, reason)

        equal: dict[tuple[tuple[int, ...], int], Tie] = defaultdict(list)
        for copy in candidates:
            if sums[copy]:  # Layers that start at zero are equal without being tied.
                equal[copy.shape, sums[copy]].append(copy)
        ties = [
            tie
            for tie in equal.values()
            if any(copy.is_embedding for copy in tie) and tie[0].stage != tie[-1].stage
        ]
        if ties and not any(report.config_ties_embeddings for report in reports):
            raise _ambiguous(ties[0], "have the same values, as if they were one weight")
        return ties

    def _checksum(self, copy: Copy) -> int:
        """Sum the bits of the whole weight. The result does not depend on how it is sharded."""
        param = self._own[copy]
        param.check_ready()
        bits = as_real(_dtensor.local(param.master).detach()).float().view(torch.int32)
        region = tuple((part.start, part.stop) for part in param.global_slices)
        mesh = runtimes_in(self._stages[copy.stage], _CALLER)[0].mesh
        # Replicas hold the same region, so the dict counts each shard once.
        by_region = dict(mesh.all_gather_object((region, int(bits.sum(dtype=torch.int64)))))
        return sum(by_region.values())

    def _config_ties_embeddings(self) -> bool:
        modules = (module for stage in self._stages.values() for module in stage.modules())
        configs = (vars(module).get("config") for module in modules)
        return any(getattr(config, "tie_word_embeddings", False) for config in configs)

    def _declared(self) -> dict[str, str]:
        declared: dict[str, str] = {}
        for stage in self._stages.values():
            declared.update(declared_ties(stage))
        return declared

    def _follow_leader(self, tie: Tie) -> None:
        own = {copy: self._own[copy] for copy in tie if copy in self._own}
        for param in own.values():
            param.check_ready()
        values = self._exchange(tie, {c: _dtensor.local(p.master) for c, p in own.items()})
        for copy, param in own.items():
            if copy != tie[0]:
                _dtensor.local(param.master).copy_(values[0])
                torch.autograd.graph.increment_version(param.master)
                mark_follower(param.master)

    # In each step

    def before_backward(self) -> None:
        """Zero the followers' gradients, if they still hold the last step's sum.

        Gradients may accumulate over several steps of the schedule. Every copy then holds the sum
        so far, and the next sum would count it once for each copy.
        """
        if self._summed:
            self._summed = False
            followers = [self._own[c] for tie in self._ties for c in tie[1:] if c in self._own]
            with _autograd.no_autograd():
                for param in followers:
                    if param.master.grad is not None:
                        _dtensor.local(param.master.grad).zero_()

    def sum_gradients(self) -> None:
        """Give every copy the sum of its tie's gradients.

        Call this once all of this rank's stages are done. Any earlier, a stage could wait for a
        copy whose backward its own rank has yet to run.
        """
        with _autograd.no_autograd():
            for tie in self._ties:
                own = {copy: self._own[copy] for copy in tie if copy in self._own}
                if tie[0].trainable:
                    self._sum(tie, own)
                elif any(param.master.requires_grad for param in own.values()):
                    raise RuntimeError(
                        f"{_listed(tie)} are tied, and were frozen in the pipeline's first step. "
                        "To train them now, make every PipelineStage and the schedule again."
                    )
        self._summed = True

    def _sum(self, tie: Tie, own: dict[Copy, ShardedParam]) -> None:
        grads = {}
        for copy, param in own.items():
            grad = param.master.grad
            shard = _dtensor.local(param.master)
            grads[copy] = torch.zeros_like(shard) if grad is None else _dtensor.local(grad)
        first, *others = self._exchange(tie, grads)
        # Add in the same order on every stage, so that all copies get the same bits.
        total = sum(others, first.to(torch.promote_types(first.dtype, torch.float32)))
        for copy, param in own.items():
            if param.master.requires_grad:
                grads[copy].copy_(total)
                if param.master.grad is None:
                    param.master.grad = param.distribute(grads[copy])

    def _exchange(self, tie: Tie, own: dict[Copy, torch.Tensor]) -> list[torch.Tensor]:
        """Send this rank's tensors to the tie's other ranks, and return one for each copy."""
        group = self._axis.group
        device = self._axis.device
        like = next(iter(own.values()))
        others = sorted({copy.rank for copy in tie} - {self._axis.rank})
        tensors = []
        transfers = []
        for copy in tie:
            if copy in own:
                tensor = own[copy].detach().to(device).contiguous()
                transfers += [
                    dist.P2POp(dist.isend, tensor, group=group, group_peer=r) for r in others
                ]
            else:
                tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
                transfers.append(dist.P2POp(dist.irecv, tensor, group=group, group_peer=copy.rank))
            tensors.append(tensor)
        if transfers and like.numel():
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
        return tensors


def as_name_groups(tied: Iterable[Iterable[str]] | None) -> list[tuple[str, ...]] | None:
    """Check the `tied` argument of `PipelineStage`, and return it as a list of tuples."""
    if tied is None:
        return None
    given = list(tied) if isinstance(tied, Iterable) else [tied]
    if not all(isinstance(names, list | tuple) for names in given):
        raise TypeError(
            f"tied={tied!r} is not a list of groups of parameter names, such as "
            "[('embedding.weight', 'head.weight')]."
        )
    return [tuple(names) for names in given]


def _named(names: Sequence[str], copies: list[Copy]) -> Tie:
    for name in names:
        if not any(name in copy.names for copy in copies):
            raise ValueError(f"`tied` names {name!r}, which is a parameter of no pipeline stage.")
    return [copy for copy in copies if not set(copy.names).isdisjoint(names)]


def _check_alike(tie: Tie) -> None:
    forms = [
        f"{'trainable' if copy.trainable else 'frozen'}, {copy.dtype}, of shape "
        f"{list(copy.shape)} and {copy.tp_placement}"
        for copy in tie
    ]
    if len(set(forms)) > 1:
        raise ValueError(
            f"{_listed(tie)} are tied, but one is {forms[0]}, and another is "
            f"{next(form for form in forms if form != forms[0])}. Make them alike, also in the "
            "plan for tensor parallelism, or give every PipelineStage tied=[] to train them apart."
        )


def _ambiguous(tie: Tie, reason: str) -> ValueError:
    tie = sorted(tie, key=lambda copy: copy.stage)
    names = tuple(dict.fromkeys(copy.names[0] for copy in tie))
    return ValueError(
        f"{_listed(tie)} {reason}. Give every PipelineStage tied=[{names}] to train them as one, "
        "from the first one's values, or tied=[] to train them apart."
    )


def _listed(tie: Tie) -> str:
    return " and ".join(f"'{copy.names[0]}' of stage {copy.stage}" for copy in tie)
