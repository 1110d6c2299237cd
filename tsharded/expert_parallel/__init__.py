"""`expert_parallel=N`: neighbouring ranks share out each layer's experts, and exchange tokens.

select.py finds the experts, params/dealt.py says who gets which, and dispatch.py is their forward.
"""
