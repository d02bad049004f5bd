"""Published initializers, which the core reaches only through the table in config/catalog.py."""
