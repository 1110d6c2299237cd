"""tsharded's Triton kernels. This package is internal to tsharded, and imports nothing of it.

Each operation has one file, which registers three functions of one signature (`registry.py`):

- the launcher, which checks its arguments and starts the Triton kernel;
- the twin, which does the same in plain PyTorch and is the specification;
- the cost, which tells the planner what the kernel would move and allocate (`cost.py`).

`launch.py` starts any kernel, and `multi_tensor.py` one that covers a list of tensors.
"""
