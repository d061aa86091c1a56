"""Compares what the ranks compute with, so that a rank that diverges causes an error and not a wrong result."""
