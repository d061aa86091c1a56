"""What runs on real ranks: sharded tensors, eager ops on them, and the calls of compiled graphs."""
