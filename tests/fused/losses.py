"""What the tests of the loss share."""

from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tsharded.fused.loss import chunks

CHUNK = 5  # No count of tokens in these tests is a multiple of it.


class _Shapes(TorchDispatchMode):
    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary = vocabulary
        self.tokens = 0  # The most whose logits were in one tensor.
        self.matmuls = 0  # Those that have the vocabulary as a dimension.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "mm" in func.__name__:
            shapes = [getattr(each, "shape", ()) for each in tree_leaves((args, result))]
            if any(self.vocabulary in shape for shape in shapes):
                self.matmuls += 1
            if result.shape[-1] == self.vocabulary:
                self.tokens = max(self.tokens, result.numel() // self.vocabulary)
        return result


def small_chunks():
    return mock.patch.object(chunks, "CHUNK_TOKENS", CHUNK)


@contextmanager
def watching_logits(vocabulary):
    """Logits come from a matmul, so this looks at the results of all of those."""
    with small_chunks(), _Shapes(vocabulary) as shapes:
        yield shapes
