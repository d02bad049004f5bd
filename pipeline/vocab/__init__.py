"""Tokenizers of every family as bytes and roles."""
