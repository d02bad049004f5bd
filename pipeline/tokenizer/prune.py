"""`prune`: dropping the tokens that a corpus uses least, leaves of the merge graph first."""

import heapq
from collections import Counter
from itertools import chain

import numpy as np

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.editing import rearranged, with_bytes
from tokengraft.pipeline.tokenizer.mixture import size_in_bytes, within_budget
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.sizing import candidate_sizes, choose_size
from tokengraft.pipeline.vocab.merge_graph import parents
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_CURVE_BYTES = 200_000
_MOST_CURVE_POINTS = 16


def prune_tokenizer(request: Request) -> Built:
    base = pruning_base(request.source)
    removals, _ = removal_order(base, count_uses(base, request), essential(base))

    def pruned(size: int) -> Vocabulary:
        return rearranged(base, np.delete(np.arange(len(base)), removals[: max(0, len(base) - size)]).tolist())

    if request.settings.size is not None:
        return Built(pruned(request.settings.size))
    held_out = within_budget(request.texts.validation, _CURVE_BYTES)
    sizes = candidate_sizes(len(base) - len(removals), len(base))
    sizes = sorted({sizes[0], *sizes[-_MOST_CURVE_POINTS:]})
    lengths = [sum(map(len, pruned(size).encode(held_out))) for size in track(sizes, "trying sizes")]
    # Every row is already trained, so no size is short of examples.
    curve = choose_size(sizes, lengths, [None] * len(sizes), size_in_bytes(held_out), request.cost)
    return Built(pruned(curve["chosen"]), curve)


def pruning_base(source: Vocabulary) -> Vocabulary:
    """The source without holes in its ids, and with any byte that it would drop from valid text."""
    if holes := source.holes:
        source = rearranged(source, np.delete(np.arange(len(source)), holes).tolist())
    if source.family != "byte-level BPE":
        return source
    return with_bytes(source, [byte for byte in source.missing_bytes if byte not in NEVER_IN_UTF8])


def essential(base: Vocabulary) -> np.ndarray:
    """True for the tokens without which some text could no longer be written, and for markers."""
    has_bytes = base.spelling.byte_level or (base.definition["model"].get("byte_fallback") and not base.missing_bytes)
    keep = base.special | (base.lengths == 1)
    keep[list(base.added)] = True
    if not has_bytes:
        # WordPiece needs each character both at a word's start and inside it.
        opening = " " if base.spelling.continuation_prefix else ""
        keep |= [text is not None and len(text.removeprefix(opening)) == 1 for text in base.texts]
    model = base.definition["model"]
    unknown = model.get("unk_id") if "unk_id" in model else model["vocab"].get(model.get("unk_token"))
    keep[[] if unknown is None else [unknown]] = True
    return keep


def count_uses(base: Vocabulary, request: Request) -> np.ndarray:
    """How often each token occurs in the training text and, at its share, the retained text."""
    mixture = request.mixture
    own, retained = (
        np.bincount(base.stream(texts), minlength=len(base)) for texts in (request.texts.train, mixture.retain)
    )
    return own + mixture.retain_weights()[0] * retained


def removal_order(base: Vocabulary, counts: np.ndarray, keep: np.ndarray) -> tuple[list[int], list[float]]:
    """The ids that can go, in an order that never strands another token, and how often each is in use by then."""
    built_from = parents(base)
    children = Counter(chain.from_iterable(built_from.values()))
    uses = counts.astype(float).tolist()
    # Of equally rare tokens the highest id goes first: it was the rarest when the source was trained.
    leaves = [(uses[i], -i) for i in np.flatnonzero(~keep).tolist() if not children[i]]
    heapq.heapify(leaves)
    removals = []
    while leaves:
        count, negated = heapq.heappop(leaves)
        removals.append(-negated)
        for parent in built_from.get(-negated, ()):
            uses[parent] += count
            children[parent] -= 1
            if not children[parent] and not keep[parent]:
                heapq.heappush(leaves, (uses[parent], -parent))
    return removals, [uses[i] for i in removals]
