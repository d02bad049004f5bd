"""The tokengraft command."""
