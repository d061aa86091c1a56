"""The global graph: whole tensors, forward and backward, with no mesh in it."""
