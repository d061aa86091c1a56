"""`ShardedTensor`, and eager ops on it."""
