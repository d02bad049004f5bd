"""A network that gives the rows of any token from its pieces in the source."""
