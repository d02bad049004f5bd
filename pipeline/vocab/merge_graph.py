"""Which tokens a tokenizer can produce, and what BPE builds each from."""

import json
import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from tokengraft.pipeline.vocab.spelling import Spelling
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def unreachable(vocabulary: Vocabulary) -> np.ndarray:
    """True for each ordinary token that the model does not return when given that token's own text."""
    model = vocabulary.definition["model"]
    flags = np.zeros(len(vocabulary), bool)
    # Longest-match models, and BPE that looks whole words up first, always do. Marked pieces have no text alone.
    if vocabulary.family not in ("byte-level BPE", "SentencePiece BPE", "Unigram") or model.get("ignore_merges"):
        return flags
    ids = [
        i
        for i in np.flatnonzero(vocabulary.lengths).tolist()
        if i not in vocabulary.added and not vocabulary.spelling.is_fallback(vocabulary.names[i])
    ]
    bare = Tokenizer.from_str(json.dumps({"model": model}))
    encodings = bare.encode_batch_fast([vocabulary.names[i] for i in ids])
    flags[ids] = [encoding.ids != [i] for i, encoding in zip(ids, encodings, strict=True)]
    return flags


def parents(vocabulary: Vocabulary) -> dict[int, tuple[int, int]]:
    """The two tokens that BPE last joins to build each token; empty for a model without merges."""
    merges = [(left, right) for left, right in vocabulary.definition["model"].get("merges", [])]
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    ways = defaultdict(list)
    for left, right in merges:
        ways[vocabulary.spelling.joined(left, right)].append((left, right))
    # Converted SentencePiece and tiktoken files list every split of a token, of which only one is ever taken.
    last = {
        name: pairs[0] if len(pairs) == 1 else _last_merge(name, ranks, vocabulary.spelling)
        for name, pairs in ways.items()
    }
    ids = vocabulary.definition["model"]["vocab"]
    return {ids[name]: (ids[pair[0]], ids[pair[1]]) for name, pair in last.items() if pair}


def _last_merge(name: str, ranks: dict[tuple[str, str], int], spelling: Spelling) -> tuple[str, str] | None:
    bare = spelling.bare(name)
    pieces, (before, _, after) = spelling.letters(bare), name.partition(bare)
    pieces[0], pieces[-1] = before + pieces[0], pieces[-1].removesuffix(spelling.word_end_suffix) + after
    while len(pieces) > 2:
        _, i = min((ranks.get(pair, math.inf), i) for i, pair in enumerate(pairwise(pieces)))
        if (pieces[i], pieces[i + 1]) not in ranks:
            return None
        pieces[i : i + 2] = [spelling.joined(pieces[i], pieces[i + 1])]
    return (pieces[0], pieces[1]) if (pieces[0], pieces[1]) in ranks else None
