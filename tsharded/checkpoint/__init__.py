"""Saves and loads a sharded model and its optimizer, as checkpoints or as full state dicts.

The files are those of `torch.distributed.checkpoint` (DCP), with a manifest of checksums and the
small values as JSON. An *item* is one tensor or other value of the state dict. A *chunk* is the
part of an item that one rank wrote, and a *box* says which part of a tensor that is.

`save` lists a rank's chunks in a `snapshot`, and commits the files in a `transaction`. `load` opens
them with a `reader`, and `model_state` and `optimizer_state` check them and then apply them.
"""
