"""Signals: each aligns the target's tokens with the source's, as a sparse matrix, from one kind of evidence."""
