"""The initializers, one to a file."""
