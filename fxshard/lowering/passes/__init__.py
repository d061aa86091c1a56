"""Passes over one rank's graph."""
