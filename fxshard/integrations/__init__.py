"""What is particular to other libraries. Only the modules that are named after one import it."""
