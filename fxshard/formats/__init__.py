"""The files that users keep, the caches, and quantities as text."""
