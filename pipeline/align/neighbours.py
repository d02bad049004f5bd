"""The source tokens nearest in meaning to each new token, and how near its own pieces are."""

import numpy as np
import torch

from tokengraft.pipeline.align import pieces as piece_signal
from tokengraft.pipeline.align.encoder import embed_texts
from tokengraft.pipeline.align.search import KEY_BLOCK, SPARES, nearest_links
from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.vocab.links import Links


def compute(pairing: Pairing) -> Signal:
    """Values are cosines. A part of a character has no meaning: no neighbours, and a cosine of zero."""
    source, target = _vectors(pairing)
    asking, answering = np.flatnonzero(target.any(1)), np.flatnonzero(source.any(1))
    queries, keys = (
        torch.from_numpy(rows).to(pairing.runtime.device, torch.float32) for rows in (target[asking], source[answering])
    )
    wanted = pairing.settings.align.neighbours
    ranked = nearest_links(asking, queries, answering, keys, wanted + SPARES, pairing.shape)
    links = {
        "neighbours": ranked.first(wanted),
        "spare_neighbours": ranked.keep(ranked.positions >= wanted),
        "piece_similarity": _with_cosines(piece_signal.compute(pairing).links["pieces"], target, source),
    }
    best = ranked.first(1).values
    report = {
        "tokens_with_neighbours": len(best),
        "mean_nearest_cosine": round(float(best.mean()), 3) if len(best) else None,
    }
    return Signal(links, report)


def _vectors(pairing: Pairing) -> tuple[np.ndarray, np.ndarray]:
    """Of every source token and every new target token; zeros for the rest."""
    assert pairing.encoder is not None
    source_size = len(pairing.source)
    if not pairing.new.any():
        return np.zeros((source_size, 1), np.float16), np.zeros((len(pairing.target), 1), np.float16)
    new_texts = [text if new else None for text, new in zip(pairing.target.texts, pairing.new, strict=True)]
    if pairing.source_vectors:
        return pairing.source_vectors(), embed_texts(pairing.encoder, new_texts, pairing.runtime)
    vectors = embed_texts(pairing.encoder, [*pairing.source.texts, *new_texts], pairing.runtime)
    return vectors[:source_size], vectors[source_size:]


def _with_cosines(links: Links, target: np.ndarray, source: np.ndarray) -> Links:
    cosines = np.empty(len(links.sources), np.float32)
    for start in range(0, len(cosines), KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        cosines[block] = np.einsum("ij,ij->i", target[links.targets[block]], source[links.sources[block]], dtype="f")
    return links.with_values(cosines)
