"""Vocabulary allocation and overlap among languages (Limisiewicz et al., 2023)."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.spatial.distance import jensenshannon

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.unknown import count_tokens
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def compare_languages(vocabulary: Vocabulary, languages: Mapping[str, Sequence[str]]) -> Json:
    """`overlap` holds Jensen-Shannon divergences in bits: 0 for the same tokens as often, and 1 for none in common."""
    counts = {
        name: np.bincount(np.concatenate(vocabulary.encode(texts)), minlength=len(vocabulary))
        for name, texts in languages.items()
    }
    counts = {name: own for name, own in counts.items() if own.any()}
    tokens = {name: count_tokens(vocabulary, languages[name]) for name in counts}
    ranks = np.arange(1, len(vocabulary) + 1)
    return {
        "allocation": {
            name: {
                "characters_per_token": round(sum(map(len, languages[name])) / tokens[name], 3),
                "average_rank": round(float(np.sort(own)[::-1] @ ranks / own.sum()), 1),
            }
            for name, own in counts.items()
        },
        "overlap": [
            {"languages": [a, b], "divergence": round(float(jensenshannon(counts[a], counts[b], 2) ** 2), 4)}
            for a, b in combinations(counts, 2)
        ],
    }
