"""Nearest neighbours, and the source tokens nearest in meaning to each new token."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModel

from tokengraft.pipeline.align import signal
from tokengraft.pipeline.align.signal import Signal, TokenizerPair
from tokengraft.pipeline.model.loading import use_fast_matmul
from tokengraft.pipeline.system.memory import kept
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import load_vocabulary

# Exact nearest-neighbour search that never holds a whole queries × keys matrix.

SPARES = 16
"""Signals do not see the source's weights, so they rank this many more tokens to stand in for under-trained ones."""
QUERY_BLOCK = 512
KEY_BLOCK = 16384


def best_keys(queries: Tensor, keys: Tensor, k: int, *, absolute: bool = False) -> tuple[Tensor, Tensor]:
    """For one block of queries: the k largest dot products, best first, and the keys that give them."""
    best, where = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
    for offset in range(0, len(keys), KEY_BLOCK):
        products = queries @ keys[offset : offset + KEY_BLOCK].T
        found = (products.abs_() if absolute else products).topk(min(k, products.shape[1]))
        best, where = torch.cat([best, found.values], 1), torch.cat([where, found.indices + offset], 1)
        best, kept = best.topk(min(k, best.shape[1]))
        where = where.gather(1, kept)
    return best, where


def nearest(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`best_keys` for any number of queries. Results are on the CPU."""
    k = min(k, len(keys))
    scores, indices = torch.empty(len(queries), k), torch.empty(len(queries), k, dtype=torch.long)
    for start in track(range(0, len(queries), QUERY_BLOCK), "searching"):
        block = slice(start, start + QUERY_BLOCK)
        scores[block], indices[block] = best_keys(queries[block], keys, k)
    return scores, indices


def nearest_links(
    targets: np.ndarray, queries: Tensor, sources: np.ndarray, keys: Tensor, k: int, shape: tuple[int, int]
) -> Alignment:
    """Links from each of `targets`, whose vectors are `queries`, to its k nearest `sources`, whose are `keys`."""
    scores, found = nearest(queries, keys, k)
    return Alignment.from_table(targets, sources[found.numpy()], scores.numpy(), shape)


# Giving each query a key of its own.

SCORES_PER_BLOCK = 1 << 25


def assign(queries: Tensor, keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Distinct keys for the first queries, as many as there are keys for, and each one's dot product.

    Queries choose in blocks, in the order given. Each block takes the free keys that maximise its total.
    """
    count = min(len(queries), len(keys))
    chosen, scores = np.empty(count, np.int64), np.empty(count, np.float32)
    free = np.ones(len(keys), bool)
    block_size = max(1, SCORES_PER_BLOCK // max(1, len(keys)))
    for start in track(range(0, count, block_size), "assigning"):
        block = slice(start, min(count, start + block_size))
        products = (queries[block] @ keys.T).cpu().numpy().compress(free, axis=1)
        rows, columns = linear_sum_assignment(products, maximize=True)
        chosen[block], scores[block] = np.flatnonzero(free)[columns], products[rows, columns]
        free[chosen[block]] = False
    return chosen, scores


# Tokens' meanings, as vectors from a multilingual text encoder.

_TOKENS_PER_BATCH = 2048
_LONGEST = 64


@torch.inference_mode()
def embed_texts(encoder: Path, texts: Sequence[str | None], runtime: Runtime) -> np.ndarray:
    """Unit-length means of the last hidden states; zeros where there is no text.

    Texts that the encoder reads alike (" the" and "the") are run once, in batches of one length and no padding.
    """
    path = encoder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path)) if path.exists() else load_vocabulary(encoder).tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(_LONGEST)
    readings = [tuple(encoding.ids) for encoding in tokenizer.encode_batch_fast([text or "" for text in texts])]
    readings = [ids if text else () for ids, text in zip(readings, texts, strict=True)]
    distinct = sorted({(), *readings}, key=lambda ids: (len(ids), ids))

    batches: list[torch.Tensor] = []
    for length, alike in groupby(distinct[1:], len):
        batches += torch.tensor(list(alike)).split(max(1, _TOKENS_PER_BATCH // length))
    model = kept("model", (encoder, runtime, "encoder"), lambda: _load(encoder, runtime))
    means = [torch.zeros(1, model.config.hidden_size, dtype=torch.half)]
    for ids in track(batches, "embedding tokens"):
        states = model(input_ids=ids.to(runtime.device)).last_hidden_state
        means.append(torch.nn.functional.normalize(states.float().mean(1), dim=1).to("cpu", torch.half))
    place = {ids: i for i, ids in enumerate(distinct)}
    return torch.cat(means).numpy()[[place[ids] for ids in readings]]


def _load(encoder: Path, runtime: Runtime) -> Any:
    model = AutoModel.from_pretrained(encoder, dtype=runtime.dtype).to(runtime.device).eval()
    use_fast_matmul(model)
    return model


# The source tokens nearest in meaning to each new token, and how near its own pieces are.


def align_neighbours(pairing: TokenizerPair) -> Signal:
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
        "piece_similarity": _with_cosines(signal.align_pieces(pairing).links["pieces"], target, source),
    }
    best = ranked.first(1).values
    report = {
        "tokens_with_neighbours": len(best),
        "mean_nearest_cosine": round(float(best.mean()), 3) if len(best) else None,
    }
    return Signal(links, report)


def _vectors(pairing: TokenizerPair) -> tuple[np.ndarray, np.ndarray]:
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


def _with_cosines(links: Alignment, target: np.ndarray, source: np.ndarray) -> Alignment:
    cosines = np.empty(len(links.sources), np.float32)
    for start in range(0, len(cosines), KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        cosines[block] = np.einsum("ij,ij->i", target[links.targets[block]], source[links.sources[block]], dtype="f")
    return links.with_values(cosines)
