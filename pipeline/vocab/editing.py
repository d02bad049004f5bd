"""A BPE's merge graph, and changing a tokenizer's tokens while everything that names an id stays true."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.spelling import Spelling, components
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MERGE_BONUS = 1e-4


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
    encodings = Tokenizer(vocabulary.tokenizer.model).encode_batch_fast([vocabulary.names[i] for i in ids])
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


def with_tokens(base: Vocabulary, names: Sequence[str], pairs: Sequence[tuple[int, int]] = ()) -> Vocabulary:
    """With these names after the last id, which are the merges `pairs` of ids, if those are given."""
    if not names:
        return base
    every = [*base.names, *names]
    # Added tokens go into the model too: on loading they would otherwise be numbered after the new ones.
    model = base.definition["model"] | {"vocab": {name: i for i, name in enumerate(every)}}
    if model["type"] == "Unigram":
        model["vocab"] = _scored(base, every, pairs)
    if "merges" in model:
        model["merges"] = [*model["merges"], *([every[left], every[right]] for left, right in pairs)]
    return base.redefined(base.definition | {"model": model})


def with_bytes(base: Vocabulary, wanted: Sequence[int]) -> Vocabulary:
    """With a token for each of these bytes. An added token may already have a byte's name, such as é."""
    return with_tokens(
        base, [name for name in map(base.spelling.byte_name, wanted) if base.tokenizer.token_to_id(name) is None]
    )


def with_pretokenizer(base: Vocabulary, pretokenizer: Json | None) -> Vocabulary:
    same = pretokenizer == base.definition["pre_tokenizer"]
    return base if same else base.redefined(base.definition | {"pre_tokenizer": pretokenizer})


def without_tokens(base: Vocabulary, ids: Sequence[int]) -> Vocabulary:
    return rearranged(base, np.delete(np.arange(len(base)), ids).tolist())


def rearranged(base: Vocabulary, order: Sequence[int]) -> Vocabulary:
    """Only the tokens `order`, numbered in that order. Merges of the others go with them."""
    ids = {base.names[old]: new for new, old in enumerate(order)}
    model = dict(base.definition["model"])
    if model["type"] == "Unigram":
        pieces = model["vocab"]
        model["vocab"] = [pieces[old] if old < len(pieces) else [base.names[old], 0.0] for old in order]
        model["unk_id"] = None if model["unk_id"] is None else ids[base.names[model["unk_id"]]]
    else:
        model["vocab"] = ids
    if "merges" in model:
        model["merges"] = [
            [a, b] for a, b in model["merges"] if a in ids and b in ids and base.spelling.joined(a, b) in ids
        ]
    added = [token | {"id": ids[token["content"]]} for token in base.added.values()]
    post_processor = renumbered(base.definition["post_processor"], ids)
    return base.redefined(base.definition | {"model": model, "added_tokens": added, "post_processor": post_processor})


def renumbered(post_processor: Json | None, ids: dict[str, int]) -> Json | None:
    """Post-processors hold the literal ids of the tokens that they add."""
    post_processor = copy.deepcopy(post_processor)
    for part in components(post_processor):
        for added in part.get("special_tokens", {}).values():
            added["ids"] = [ids[name] for name in added["tokens"]]
        for role in {"cls", "sep"} & part.keys():
            part[role][1] = ids[part[role][0]]
    return post_processor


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


def _scored(base: Vocabulary, names: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[tuple[str, float]]:
    """A merged token just beats its two parts, and an earlier merge a later one. So text is cut as before, but for
    the cuts that merges close."""
    scores = [score for _, score in base.definition["model"]["vocab"]]
    scores += [min(scores)] * (len(names) - len(scores) - len(pairs))
    for rank, (left, right) in enumerate(pairs):
        scores.append(scores[left] + scores[right] + _MERGE_BONUS * (2 - rank / len(pairs)))
    return list(zip(names, scores, strict=True))
