"""`fxshard serve`: transformers' own server and scheduler, on a model that is sharded over the ranks."""
