"""Continued training."""
