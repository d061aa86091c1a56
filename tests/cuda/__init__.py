"""The CUDA path on the null GPU: `null/` counts what is asked of the device, and `interpret/` checks values."""
