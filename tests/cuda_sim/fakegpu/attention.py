"""Values for torch's fused attention, in fp32. Tensors are [batch, heads, tokens, width].

A backward computes the forward again, so the saved log-sum-exp is not filled in. The seed of the
dropout mask travels in the output that holds the random state on a GPU.
"""

import torch


class _Attention:
    def __init__(self, query, key, value, bias, dropout, causal, scale, seed):
        self.groups = query.shape[1] // key.shape[1]
        self.query = query.float()
        self.key = key.float().repeat_interleave(self.groups, 1)
        self.value = value.float().repeat_interleave(self.groups, 1)
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale

        scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            scores += bias
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        # A query that may see no key gives zeros.
        self.weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, True), 0)
        self.kept = 1
        if dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
            self.kept = (draws >= dropout) / (1 - dropout)

    def output(self):
        return (self.weights * self.kept) @ self.value

    def gradients(self, grad):
        """For the query, the key, the value and the bias."""
        for_weights = grad.float() @ self.value.mT * self.kept
        for_scores = self.weights * (for_weights - (for_weights * self.weights).sum(-1, True))
        for_query = for_scores @ self.key * self.scale
        for_key = for_scores.mT @ self.query * self.scale
        for_value = (self.weights * self.kept).mT @ grad.float()
        return for_query, self._by_group(for_key), self._by_group(for_value), for_scores

    def _by_group(self, grad):
        return grad.unflatten(1, (-1, self.groups)).sum(2)


def _new_seed():
    return int(torch.randint(2**62, (), device="cpu"))


def flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    seed = _new_seed()
    output = _Attention(query, key, value, None, dropout, causal, scale, seed).output()
    return output, None, None, None, None, None, torch.tensor([seed, 0]), None, None


def flash_backward(grad, query, key, value, *saved, scale=None):
    *_, dropout, causal, state, _ = saved
    seed = state.tolist()[0]
    return _Attention(query, key, value, None, dropout, causal, scale, seed).gradients(grad)[:3]


def _each_sequence(tensors, bounds, causal, scale, left, right):
    """For tensors that are [tokens, heads, width], yield each sequence's attention and the rest."""
    for parts in zip(*(each.split(bounds.diff().tolist()) for each in tensors), strict=True):
        query, key, value, *rest = (part.transpose(0, 1)[None] for part in parts)
        behind = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        bias = torch.zeros(behind.shape)
        for distance, limit in ((behind, left), (-behind, right)):
            if limit is not None and limit >= 0:
                bias[distance > limit] = -torch.inf
        yield _Attention(query, key, value, bias, 0.0, causal, scale, None), *rest


def _joined(sequences):
    return torch.cat([sequence[0].transpose(0, 1) for sequence in sequences])


def varlen(
    query, key, value, bounds, key_bounds, longest, longest_key, dropout, causal, debug, *,
    scale=None, window_size_left=None, window_size_right=None, **others,
):  # fmt: skip
    assert bounds.equal(key_bounds)
    assert longest == longest_key == bounds.diff().max()
    assert not dropout
    assert all(option is None for option in others.values())
    window = (window_size_left, window_size_right)
    each = _each_sequence((query, key, value), bounds, causal, scale, *window)
    return _joined(attention.output() for (attention,) in each), None, None, None, None


def varlen_backward(
    grad, query, key, value, output, sums, bounds, *saved,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    *_, causal, _, _ = saved
    window = (window_size_left, window_size_right)
    each = _each_sequence((query, key, value, grad), bounds, causal, scale, *window)
    grads = [attention.gradients(own_grad)[:3] for attention, own_grad in each]
    return tuple(map(_joined, zip(*grads, strict=True)))


def efficient(query, key, value, bias, saves, dropout=0.0, causal=False, *, scale=None):
    seed = _new_seed()
    output = _Attention(query, key, value, bias, dropout, causal, scale, seed).output()
    return output, None, torch.tensor(seed), None


def efficient_backward(
    grad, query, key, value, bias, output, sums, seed, offset, dropout, wanted, causal=False, *,
    scale=None,
):  # fmt: skip
    attention = _Attention(query, key, value, bias, dropout, causal, scale, int(seed))
    *for_inputs, for_bias = attention.gradients(grad)
    return *for_inputs, for_bias if wanted[3] else None
