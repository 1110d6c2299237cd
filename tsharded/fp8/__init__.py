"""Linear layers whose weights are all-gathered in fp8, and whose three matmuls are in fp8.

`select` chooses the layers and `convert` plugs them in. A weight's way to its matmul is
`weight_scales`, `format`, `weight`. The layer itself is `linear_math`, which `linear` runs eagerly
and `ops` under torch.compile. Stacked experts have `experts_math` and `experts_ops` in their place.

An *amax* is the largest magnitude among the elements that share a scale, and a *granularity* says
which elements those are. A matrix has two *layouts*: plain and transposed, each contiguous.
"""
