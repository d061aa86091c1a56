"""Cuts a batch into microbatches and a graph into stages, and times their runs."""
