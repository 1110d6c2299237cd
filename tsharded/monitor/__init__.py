"""What a sharded model holds, sends and waits for, and what has gone wrong in it."""
