"""For each call, picks a compiled specialization and runs it."""
