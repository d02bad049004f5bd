"""Scoring models on identical text."""
