"""Chooses layouts, orders the collectives and fits the memory."""
