"""Signals that link target tokens to source tokens, one module each."""
