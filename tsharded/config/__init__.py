"""The options of `shard`, checked. Plain Python."""
