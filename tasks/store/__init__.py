"""The outputs folder on disk."""
