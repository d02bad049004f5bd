"""A report whose token table is as large as a real one gets."""

import json

import numpy as np
import tiny

from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import as_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary
from tokengraft.tasks.report.tokens import TokenUsage

LINKS = {"pieces": 5, "neighbours": 3, "co-occurrence": 1, "embedding weights": 8, "LM head weights": 8}


def random_vocabulary(size, letters, draw):
    words = draw.choice(list(letters), (size + size // 10, 11)).view("<U11").ravel().tolist()
    words = list(dict.fromkeys("▁" * (i % 2) + word[: 5 + i % 7] for i, word in enumerate(words)))[: size - 1]
    definition = as_vocabulary(tiny.listed("a")).definition
    definition["model"] = {"type": "WordLevel", "unk_token": tiny.END}
    definition["model"]["vocab"] = {word: i for i, word in enumerate([tiny.END, *words])}
    return Vocabulary(json.dumps(definition), {"eos": tiny.END})


def large_usage(record, size=131072):
    """Every token is new, and its spelling and links are random, so they compress worse than real ones."""
    draw = np.random.default_rng(0)
    usage = TokenUsage(record, random_vocabulary(size, "абвгдежзиклмнопрстуфхцчшщюя", draw))
    usage.source = random_vocabulary(size, "abcdefghijklmnopqrstuvwxyz", draw)
    usage.frequencies = draw.zipf(2, size)
    usage.alignments = {
        name: Alignment.from_table(
            np.arange(size), draw.integers(size, size=(size, n)), draw.normal(0, 0.5, (size, n)), (size, size)
        )
        for name, n in LINKS.items()
    }
    return usage
