"""`scripts/gpu-report`. The command itself needs only the standard library."""
