"""Finding tokens inside a string of bytes."""

from collections.abc import Mapping


def tokens_within(raw: bytes, index: Mapping[bytes, int]) -> list[tuple[int, int, int]]:
    """The start, end and id of every occurrence of a token of `index`, by start and then by end."""
    return [
        (start, end, found)
        for start in range(len(raw))
        for end in range(start + 1, len(raw) + 1)
        if (found := index.get(raw[start:end])) is not None
    ]
