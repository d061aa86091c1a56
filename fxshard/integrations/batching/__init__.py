"""transformers' continuous batching on a compiled model. Its scheduler stays, and what touches a device is replaced."""
