"""How alike two replies are. Reports import this, so it must stay free of torch."""

from difflib import SequenceMatcher


def overlap(ours: str, theirs: str) -> float:
    """The share of characters that lie in stretches which both texts have."""
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio()
