"""Carrying a plan out, and what it leaves."""
