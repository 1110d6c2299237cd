"""`Precision(frozen="nf4")`: frozen linear weights that are held and all-gathered in 4 bits.

`select` chooses the weights, `encoding` makes each rank's bytes of one, and `format` all-gathers
and expands them. Note [NF4 records] in tsharded_kernels/nf4/records.py describes the bytes.
"""
