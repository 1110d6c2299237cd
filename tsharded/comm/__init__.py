"""Meshes of ranks, the streams that collectives run on, and settings of NCCL and the allocator."""
