"""A byte-level or SentencePiece-style BPE tokenizer, as the keys of a GGUF file."""

import logging
from itertools import pairwise
from typing import Any

from gguf import TokenType

from tokengraft.pipeline.vocab.gguf_pretokenizers import puts_space_first
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def add_vocabulary(writer: Any, vocabulary: Vocabulary, pretokenizer: str, rows: int, stops: list[int]) -> None:
    """llama.cpp wants a token for every row, so padding rows get unused ones."""
    kinds = [_kind(vocabulary, i) for i in range(rows)]
    names = [f"[PAD{i}]" if kind == TokenType.UNUSED else vocabulary.names[i] for i, kind in enumerate(kinds)]
    writer.add_tokenizer_model("gpt2" if vocabulary.spelling.byte_level else "llama")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list(names)
    writer.add_token_types(kinds)
    if vocabulary.spelling.byte_level:
        writer.add_token_merges([" ".join(pair) for pair in vocabulary.definition["model"]["merges"]])
    else:
        writer.add_token_scores(_scores(names, kinds, vocabulary.definition["model"]["merges"]))
        writer.add_add_space_prefix(puts_space_first(vocabulary.definition))

    framed = vocabulary.tokenizer.encode("a")
    opens, closes = bool(framed.special_tokens_mask[0]), bool(framed.special_tokens_mask[-1])
    # Always named: llama.cpp's own default for both is token 11.
    writer.add_bos_token_id(framed.ids[0] if opens else vocabulary.start)
    writer.add_eos_token_id(vocabulary.end)
    writer.add_add_bos_token(opens)
    writer.add_add_eos_token(closes)
    for role, add in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
        if role in vocabulary.roles:
            add(vocabulary.roles[role])
    # The format has room for two more tokens that end a generation.
    others = [i for i in stops if i != vocabulary.end]
    for i, add in zip(others, (writer.add_eot_token_id, writer.add_eom_token_id), strict=False):
        add(i)
    if template := vocabulary.options.get("chat_template"):
        writer.add_chat_template(template)


def _kind(vocabulary: Vocabulary, i: int) -> int:
    if i >= len(vocabulary) or not (name := vocabulary.names[i]):
        return TokenType.UNUSED
    if vocabulary.special[i]:
        return TokenType.CONTROL
    if vocabulary.spelling.is_fallback(name):
        return TokenType.BYTE
    # Gemma lists its runs of spaces as added tokens, but llama.cpp would print those with their marks.
    is_literal = vocabulary.spelling.byte_level or vocabulary.tokens[i] == name.encode()
    return TokenType.USER_DEFINED if i in vocabulary.added and is_literal else TokenType.NORMAL


def _scores(names: list[str], kinds: list[int], merges: list[list[str]]) -> list[float]:
    """llama.cpp reads no merges for this family: it joins whichever neighbours make the token of the highest score.

    BPE cuts a stretch of text as it would cut that stretch alone, so only one pair can ever meet to make a given token.
    With that pair's rank for a score, both take the same steps.
    """
    ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
    pairs = [
        _last_pair(name, ranks) if kind == TokenType.NORMAL else None for name, kind in zip(names, kinds, strict=True)
    ]
    if unmerged := ["".join(pair) for pair in pairs if pair and pair not in ranks]:
        log.warning(
            "No merge makes %d of the tokens, such as %r, but llama.cpp will use them; "
            "its ids differ from the tokenizer's on text that holds them.",
            len(unmerged),
            unmerged[0],
        )
    return [-float(ranks.get(pair, len(ranks)) if pair else len(ranks)) for pair in pairs]


def _last_pair(name: str, ranks: dict[tuple[str, str], int]) -> tuple[str, str] | None:
    """The two pieces that merging leaves of a token's characters, if it gets so far."""
    pieces = list(name)
    while len(pieces) > 2:
        rank, at = min((ranks.get(pair, len(ranks)), at) for at, pair in enumerate(pairwise(pieces)))
        if rank == len(ranks):
            return None
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return (pieces[0], pieces[1]) if len(pieces) == 2 else None
