"""`context_parallel=N`: N neighbouring ranks share the tokens of each sequence.

Start with blocks.py, which gives each block a part of the tokens. attention.py lets the model's own
attention see whole sequences, and probe.py finds out whether a model can be split at all.
"""
