"""The source tokens nearest in meaning to each new token, and how near its own pieces are."""

import numpy as np
import torch

from tokengraft.pipeline.align import pieces as piece_signal
from tokengraft.pipeline.align.encoder import embed_texts
from tokengraft.pipeline.align.links import Links
from tokengraft.pipeline.align.search import nearest
from tokengraft.pipeline.align.signal import Pairing, Signal


def compute(pairing: Pairing) -> Signal:
    """Values are cosines. A part of a character has no meaning: no neighbours, and a cosine of zero."""
    assert pairing.encoder is not None
    runtime = pairing.runtime
    if pairing.source_vectors:
        source = pairing.source_vectors().astype(np.float32)
    else:
        source = embed_texts(pairing.encoder, pairing.source.texts, runtime).astype(np.float32)
    new_texts = [text if match < 0 else None for text, match in zip(pairing.target.texts, pairing.shared, strict=True)]
    target = embed_texts(pairing.encoder, new_texts, runtime).astype(np.float32)

    asking, answering = np.flatnonzero(target.any(1)), np.flatnonzero(source.any(1))
    queries, keys = (torch.from_numpy(rows).to(runtime.device) for rows in (target[asking], source[answering]))
    cosines, found = (part.numpy() for part in nearest(queries, keys, pairing.workflow.align.neighbours))
    neighbours = Links.from_entries(
        asking.repeat(found.shape[1]), answering[found.ravel()], cosines.ravel(), pairing.shape
    )

    pieces = piece_signal.compute(pairing).links["pieces"]
    similarity = pieces.with_values(np.einsum("ij,ij->i", target[pieces.targets], source[pieces.sources]))
    report = {
        "tokens_with_neighbours": len(asking),
        "mean_nearest_cosine": round(float(cosines[:, 0].mean()), 3) if cosines.size else None,
    }
    return Signal({"neighbours": neighbours, "piece_similarity": similarity}, report)
