"""The steps of a mixture of experts: sorting tokens by expert, and grouped matmuls.

`fused/experts.py` joins them into one autograd function.
"""
