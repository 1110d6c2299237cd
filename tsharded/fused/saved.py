"""Reads what a fused function has saved for its backward."""

from typing import Any

from torch import Tensor


def saved_inputs(ctx: Any) -> tuple[Tensor, ...]:
    """Return `ctx.saved_tensors`. If one has been edited since, the error names the remedy.

    A norm that computes in fp32 saves a copy of its input, so a model may have got away with
    `x += f(norm(x))`. A fused norm saves the input itself.
    """
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            error.args = (
                f"{error}\nA norm that tsharded has fused needs its input for backward. Write "
                "`x = x + ...` in place of `x += ...`, or call tsharded.shard(model, fuse=False).",
            )
        raise
