"""Has each neighbour take the fused loss of its own share of the tokens."""

from collections.abc import Callable

from torch import Tensor, nn

from tsharded.context_parallel.neighbours import Neighbours

_NEIGHBOURS = "_tsharded_neighbours"

# Takes [tokens, width] and the labels. Returns each token's loss, or their sum.
TokenLoss = Callable[[Tensor, Tensor], Tensor]


def share_out(model: nn.Module, neighbours: Neighbours) -> None:
    """Mark the head of a model of transformers, if it has one."""
    get_head = getattr(model, "get_output_embeddings", None)
    head = get_head() if callable(get_head) else None
    if isinstance(head, nn.Module):
        vars(head)[_NEIGHBOURS] = neighbours


def over_all_tokens(head: nn.Module, loss_of: TokenLoss, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return `loss_of(hidden, labels)`, of which this rank computes a share if `head` is marked."""
    neighbours: Neighbours | None = vars(head).get(_NEIGHBOURS)
    if neighbours is None:
        return loss_of(hidden, labels)
    neighbours.check_same({"labels": labels})
    if len(labels) < neighbours.axis.size:
        return loss_of(hidden, labels)
    share = neighbours.share(len(labels))
    own = loss_of(share.of(hidden, 0), share.of(labels, 0))
    return neighbours.gather_rows(own, share) if own.ndim else neighbours.stack(own).sum()
