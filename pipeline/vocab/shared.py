"""Which target tokens the source already has."""

import numpy as np

from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# What a source lacks a token for, another of its tokens has usually stood in for.
_STAND_INS = {"bos": "eos", "pad": "eos", "sep": "eos", "cls": "bos", "eos": "sep"}


def match_shared(source: Vocabulary, target: Vocabulary) -> np.ndarray:
    """The source id of each target token, or -1: ordinary tokens by bytes, special ones by role, then by name."""
    shared = np.array([source.index.get(token, -1) for token in target.tokens], np.int64)
    # Llama 2 has both `a` and `<0x61>`. Given the first one's head row, the second would take half its probability.
    for i in np.setdiff1d(np.flatnonzero(target.lengths), list(target.index.values())):
        namesake = source.tokenizer.token_to_id(target.names[i])
        if namesake is not None and source.tokens[namesake] == target.tokens[i]:
            shared[i] = namesake
    old_empty, new_empty = source.tokenizer.token_to_id(""), target.tokenizer.token_to_id("")  # as Whisper has
    if old_empty is not None and new_empty is not None:
        shared[new_empty] = old_empty
    for i in np.flatnonzero(target.special):
        name = target.names[i]
        roles = [role for role, holder in target.roles.items() if holder == i]
        choices = (
            *(source.roles.get(role) for role in roles),
            source.tokenizer.token_to_id(name),
            *(source.roles.get(_STAND_INS.get(role, ""), source.start if role == "cls" else None) for role in roles),
        )
        shared[i] = next((choice for choice in choices if choice is not None), -1)
    return shared


def pieces_in(source: Vocabulary, target: Vocabulary, shared: np.ndarray | None = None) -> Links:
    """A shared token is its own one piece. A new special token has none: its spelling is not its meaning."""
    matches = (match_shared(source, target) if shared is None else shared).tolist()
    rows = [
        [match] if match >= 0 else [] if special else source.split(token)
        for token, match, special in zip(target.tokens, matches, target.special, strict=True)
    ]
    words = [i for i, token in target.added.items() if token["single_word"] and rows[i] and matches[i] < 0]
    for i, ids in zip(words, source.encode([target.names[i] for i in words]), strict=True):
        rows[i] = ids.tolist()  # a term, which the source cuts at its hyphens and spaces first
    return Links.from_lists(rows, len(source))
