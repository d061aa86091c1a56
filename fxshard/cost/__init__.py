"""Predicted time, and what fuses."""
