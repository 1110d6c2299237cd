"""Meshes of ranks, the streams that collectives run on, and the settings of NCCL and the allocator."""
