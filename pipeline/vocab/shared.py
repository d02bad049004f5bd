"""What two vocabularies share: tokens, and boundaries in a text."""

import numpy as np

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# What a source lacks a token for, another of its tokens has usually stood in for.
_STAND_INS = {"bos": "eos", "pad": "eos", "sep": "eos", "cls": "bos", "eos": "sep"}


def check_same_vocabulary(target: Vocabulary, other: Vocabulary, key: str) -> None:
    if target.tokens != other.tokens:
        raise InputError(
            f"{key} has another vocabulary than this run ({len(other)} tokens against {len(target)}, or other ids); "
            f"change {key}, or set tokenizer.mode to adopt and tokenizer.from to that model."
        )


def match_shared(source: Vocabulary, target: Vocabulary) -> np.ndarray:
    """The source id of each target token, or -1: ordinary tokens by bytes, special ones by role, then by name."""
    shared = np.array([source.index.get(token, -1) for token in target.tokens], np.int64)
    # Llama 2 has both `a` and `<0x61>`. With the first one's logit, the second would take half its probability.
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


def pieces_in(source: Vocabulary, target: Vocabulary, shared: np.ndarray | None = None) -> Alignment:
    """A shared token is its own one piece. A new special token has none: its spelling is not its meaning."""
    matches = (match_shared(source, target) if shared is None else shared).tolist()
    rows = [
        [match] if match >= 0 else [] if special else source.split(token)
        for token, match, special in zip(target.tokens, matches, target.special, strict=True)
    ]
    words = [i for i, token in target.added.items() if token["single_word"] and rows[i] and matches[i] < 0]
    for i, ids in zip(words, source.encode([target.names[i] for i in words]), strict=True):
        rows[i] = ids.tolist()  # a term, which the source cuts at its hyphens and spaces first
    return Alignment.from_lists(rows, len(source))


def shared_ends(
    target: Vocabulary, target_ids: np.ndarray, source: Vocabulary, source_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the target tokens and of the source tokens that end at the same byte.

    Bytes are counted back from the end, since some tokenizers put a space in front.
    """
    remaining = [
        (lengths := vocabulary.lengths[ids]).sum() - lengths.cumsum()
        for vocabulary, ids in ((target, target_ids), (source, source_ids))
    ]
    _, in_target, in_source = np.intersect1d(remaining[0], remaining[1], return_indices=True)
    return in_target[::-1].copy(), in_source[::-1].copy()


def shared_starts(
    target: Vocabulary, target_ids: np.ndarray, source: Vocabulary, source_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the tokens that begin at the same byte. None if a tokenizer drops or adds bytes, which would
    shift every boundary."""
    size = target.lengths[target_ids].sum()
    if not size or not len(source_ids) or abs(size - source.lengths[source_ids].sum()) > 1:
        return target_ids[:0], source_ids[:0]
    in_target, in_source = shared_ends(target, target_ids, source, source_ids)
    return np.append(0, in_target[:-1] + 1), np.append(0, in_source[:-1] + 1)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Of the ids that both begin with."""
    return int((one[: len(other)] == other[: len(one)]).cumprod().sum())


def encode_after(vocabulary: Vocabulary, prompt: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids of both, encoded together: alone, some tokenizers would put a space before the text."""
    alone, both = vocabulary.encode([prompt, prompt + text])
    if (shared := common_length(alone, both)) < len(alone):  # a token spans the seam
        return alone, vocabulary.encode([text])[0]
    return alone, both[shared:]
