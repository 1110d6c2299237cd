"""Has each neighbour take the fused loss of its own share of the tokens."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from tsharded.context_parallel.neighbours import Neighbours

_CALL = "_tsharded_latest_call"

# Takes [tokens, width] and the labels. Returns each token's loss, or their sum.
TokenLoss = Callable[[Tensor, Tensor], Tensor]


class Call(Protocol):
    """The latest call of a model. Only if it `may_split` have the neighbours the same batch."""

    neighbours: Neighbours
    may_split: bool


def share_out(model: nn.Module, call: Call) -> None:
    """Mark the head of a model of transformers, if it has one."""
    get_head = getattr(model, "get_output_embeddings", None)
    head = get_head() if callable(get_head) else None
    if isinstance(head, nn.Module):
        vars(head)[_CALL] = call


def over_all_tokens(head: nn.Module, loss_of: TokenLoss, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return `loss_of(hidden, labels)`, of which this rank computes a share if `head` is marked."""
    call: Call | None = vars(head).get(_CALL)
    if call is None or not call.may_split:
        return loss_of(hidden, labels)
    neighbours = call.neighbours
    neighbours.check_same({"labels": labels})
    if len(labels) < neighbours.axis.size:
        return loss_of(hidden, labels)
    share = neighbours.share(len(labels))
    own = loss_of(neighbours.own(hidden, 0, share), share.of(labels, 0))
    return neighbours.gather_rows(own, share) if own.ndim else neighbours.stack(own).sum()
