"""Finished models for other tools."""
