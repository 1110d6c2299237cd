"""Hybrid sharding: groups that each shard the whole model, and average their gradients."""
