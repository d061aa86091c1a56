"""For each call, picks a compiled variant and runs it."""
