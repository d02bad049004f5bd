"""Published initializers that need only the tokens' spellings."""

from collections.abc import Iterable

import numpy as np

from tokengraft.pipeline.align.signal import tokens_within
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.vocab.alignment import Alignment

Piece = tuple[int, int, int]
"""Start, end and source id."""


def random(graft: Graft) -> Initialized:
    """Draws from the Gaussian of the source's embeddings: the baseline that knows nothing."""
    return graft.mix(graft.no_links(), otherwise=graft.random_rows())


def mean(graft: Graft) -> Initialized:
    """The mean of the source's embeddings, as when transformers resizes a model."""
    return graft.mix(graft.no_links())


def retok(graft: Graft) -> Initialized:
    """ReTok: the mean of the token's pieces."""
    return graft.mix(graft.links["pieces"])


def morphological(graft: Graft) -> Initialized:
    """The embedding generator: the mean of the token's pieces and of the source tokens that contain it."""
    relatives = graft.links["pieces"].followed_by(graft.links["containers"])
    return graft.mix(Alignment.from_matrix(relatives.matrix() > 0))


def vipi(graft: Graft) -> Initialized:
    """VIPI: the mean over the token's best splits, which have the fewest pieces, then the longest single piece."""
    index = {token: i for token, i in graft.source.index.items() if graft.trained[i]}
    entries = [
        (target, source, uses)
        for target in np.flatnonzero(~graft.copied & ~graft.target.special).tolist()
        for source, uses in _piece_uses(graft.target.tokens[target], index)
    ]
    targets, sources, uses = np.array(entries, np.float64).reshape(-1, 3).T
    weights = Alignment.from_entries(targets.astype(np.int64), sources, uses, graft.shape)
    # A token with bytes that the source cannot spell has no split; it takes the pieces that it does have.
    pieces = graft.links["pieces"]
    return graft.mix(weights.followed_by(pieces.keep(weights.counts[pieces.targets] == 0)))


def _piece_uses(token: bytes, index: dict[bytes, int]) -> list[tuple[int, float]]:
    """Each piece and the share of the best splits that use it. Splits are counted, as they can be too many to list."""
    size = len(token)
    pieces = tokens_within(token, index)
    before = _fewest(((start, end) for start, end, _ in pieces), 0)
    if size not in before:
        return []
    after = _fewest(((end, start) for start, end, _ in reversed(pieces)), size)
    pieces = [(s, e, i) for s, e, i in pieces if before.get(s, size) + 1 + after.get(e, size) == before[size]]
    longest = max((end - start for start, end, _ in pieces), default=0)
    # The splits that hold a longest piece are all the splits, less those that hold none.
    every, total = _splits_through(pieces, size)
    without, excluded = _splits_through([piece for piece in pieces if piece[1] - piece[0] < longest], size)
    return [(piece[2], (every[piece] - without.get(piece, 0)) / (total - excluded)) for piece in pieces]


def _fewest(steps: Iterable[tuple[int, int]], origin: int) -> dict[int, int]:
    """The fewest steps to each place that can be reached. Steps into a place come before steps out of it."""
    fewest = {origin: 0}
    for here, there in steps:
        if here in fewest:
            fewest[there] = min(fewest[here] + 1, fewest.get(there, fewest[here] + 1))
    return fewest


def _splits_through(pieces: list[Piece], size: int) -> tuple[dict[Piece, int], int]:
    """How many ways of spelling the token from these pieces use each one, and how many there are in all."""
    to, onward = [1] + [0] * size, [0] * size + [1]
    for start, end, _ in pieces:
        to[end] += to[start]
    for start, end, _ in reversed(pieces):
        onward[start] += onward[end]
    return {piece: to[piece[0]] * onward[piece[1]] for piece in pieces}, to[size]
