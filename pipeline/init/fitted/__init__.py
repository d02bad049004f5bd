"""The default initializer."""
