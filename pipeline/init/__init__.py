"""Initializers, which give the target's tokens their embeddings and their weights in the LM head."""
