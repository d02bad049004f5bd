"""Initializers, one module each."""
