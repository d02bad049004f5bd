"""The source tokens nearest in meaning to each new token, by a multilingual text encoder and an exact search."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

from tokengraft.pipeline.align.signal import Signal, TokenizerPair
from tokengraft.pipeline.model.loading import use_fast_matmul
from tokengraft.pipeline.system.memory import kept
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import pieces_in

SPARES = 16
"""Signals do not see the source's weights, so they rank this many more tokens to stand in for under-trained ones."""
SCORES_PER_BLOCK = 1 << 25
"""No search holds a whole queries × keys matrix."""
_TOKENS_PER_BATCH = 2048
_LONGEST = 64
_COSINES_PER_BLOCK = 16384


def align_neighbours(pair: TokenizerPair) -> Signal:
    """Values are cosines. A part of a character has no meaning: no neighbours, and a cosine of zero."""
    source, target = _vectors(pair)
    asking, answering = np.flatnonzero(target.any(1)), np.flatnonzero(source.any(1))
    queries, keys = (
        torch.from_numpy(rows).to(pair.runtime.device, torch.float32) for rows in (target[asking], source[answering])
    )
    wanted = pair.settings.align.neighbours
    ranked = align_nearest(asking, queries, answering, keys, wanted + SPARES, pair.shape)
    alignments = {
        "neighbours": ranked.first(wanted),
        "spare_neighbours": ranked.keep(ranked.positions >= wanted),
        "piece_similarity": _with_cosines(pieces_in(pair.source, pair.target, pair.shared), target, source),
    }
    best = ranked.first(1).values
    report = {
        "tokens_with_neighbours": len(best),
        "mean_nearest_cosine": round(float(best.mean()), 3) if len(best) else None,
    }
    return Signal(alignments, report)


def nearest(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For each query, the k largest dot products, best first, and the keys that give them. Both are on the CPU."""
    blocks = queries.split(max(1, SCORES_PER_BLOCK // max(1, len(keys))))
    found = [(block @ keys.T).topk(min(k, len(keys))) for block in track(blocks, "searching")]
    return torch.cat([one.values for one in found]).cpu(), torch.cat([one.indices for one in found]).cpu()


def align_nearest(
    targets: np.ndarray, queries: Tensor, sources: np.ndarray, keys: Tensor, k: int, shape: tuple[int, int]
) -> Alignment:
    """Each of `targets`, whose vectors are `queries`, with its k nearest `sources`, whose are `keys`."""
    scores, found = nearest(queries, keys, k)
    return Alignment.from_table(targets, sources[found.numpy()], scores.numpy(), shape)


@torch.inference_mode()
def embed_texts(encoder: Path, texts: Sequence[str | None], runtime: Runtime) -> np.ndarray:
    """Unit-length means of the last hidden states; zeros where there is no text.

    Texts that the encoder reads alike (" the" and "the") are run once, in batches of one length and no padding.
    """
    path = encoder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path)) if path.exists() else load_vocabulary(encoder).tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(_LONGEST)
    spellings = [tuple(encoding.ids) for encoding in tokenizer.encode_batch_fast([text or "" for text in texts])]
    spellings = [ids if text else () for ids, text in zip(spellings, texts, strict=True)]
    distinct = sorted({(), *spellings}, key=lambda ids: (len(ids), ids))

    batches: list[Tensor] = []
    for length, alike in groupby(distinct[1:], len):
        batches += torch.tensor(list(alike)).split(max(1, _TOKENS_PER_BATCH // length))
    model = kept("model", (encoder, runtime, "encoder"), lambda: _load(encoder, runtime))
    means = [torch.zeros(1, model.config.hidden_size, dtype=torch.half)]
    for ids in track(batches, "embedding tokens"):
        states = model(input_ids=ids.to(runtime.device)).last_hidden_state
        means.append(torch.nn.functional.normalize(states.float().mean(1), dim=1).to("cpu", torch.half))
    place = {ids: i for i, ids in enumerate(distinct)}
    return torch.cat(means).numpy()[[place[ids] for ids in spellings]]


def _load(encoder: Path, runtime: Runtime) -> PreTrainedModel:
    model = AutoModel.from_pretrained(encoder, dtype=runtime.dtype, use_kernels=False).to(runtime.device).eval()
    use_fast_matmul(model)
    return model


def _vectors(pair: TokenizerPair) -> tuple[np.ndarray, np.ndarray]:
    """Of every source token and every new target token; zeros for the rest."""
    assert pair.encoder is not None
    source_size = len(pair.source)
    if not pair.new.any():
        return np.zeros((source_size, 1), np.float16), np.zeros((len(pair.target), 1), np.float16)
    new_texts = [text if new else None for text, new in zip(pair.target.texts, pair.new, strict=True)]
    if pair.source_vectors:
        return pair.source_vectors(), embed_texts(pair.encoder, new_texts, pair.runtime)
    vectors = embed_texts(pair.encoder, [*pair.source.texts, *new_texts], pair.runtime)
    return vectors[:source_size], vectors[source_size:]


def _with_cosines(pieces: Alignment, target: np.ndarray, source: np.ndarray) -> Alignment:
    cosines = np.empty(len(pieces.sources), np.float32)
    for start in range(0, len(cosines), _COSINES_PER_BLOCK):
        block = slice(start, start + _COSINES_PER_BLOCK)
        cosines[block] = np.einsum("ij,ij->i", target[pieces.targets[block]], source[pieces.sources[block]], dtype="f")
    return pieces.with_values(cosines)
