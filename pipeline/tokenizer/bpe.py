"""Training a byte-level BPE that carries over the source's markers."""

import copy
import json
import re
from collections.abc import Sequence

from tokenizers import Tokenizer, pre_tokenizers, trainers

from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.vocab.spelling import components
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Scripts written without spaces would otherwise get whole clauses as tokens.
_LONGEST_TOKEN_BYTES = 64
_BATCH = 256


def carried_markers(source: Vocabulary, size: int) -> list[Json]:
    """Special and added tokens, but for runs of whitespace, which BPE learns, and Gemma's unused thousands."""
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    known = {i: plain | {"content": source.names[i]} for i in source.roles.values()} | source.added
    markers = [
        token
        for i, token in sorted(known.items())
        if source.special[i] or (source.tokens[i].strip() and not re.fullmatch(r"<unused\d+>", token["content"]))
    ]
    if size < 256 + len(markers):
        raise InputError(
            f"tokenizer.vocab_size is {size}, but 256 bytes and {len(markers)} special tokens must fit; "
            f"set it to {256 + len(markers)} or more."
        )
    return markers


def train_bpe(
    source: Vocabulary, texts: Sequence[str], size: int, pretokenizer: Json, normalizer: Json | None = None
) -> Vocabulary:
    markers = carried_markers(source, size)
    empty = {
        "normalizer": normalizer,
        "pre_tokenizer": pretokenizer,
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    tokenizer = Tokenizer.from_str(json.dumps(empty))
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[token["content"] for token in markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=_LONGEST_TOKEN_BYTES,
        show_progress=False,
    )
    starts = track(range(0, len(texts), _BATCH), "counting words")
    tokenizer.train_from_iterator((list(texts[start : start + _BATCH]) for start in starts), trainer)

    definition = json.loads(tokenizer.to_str())
    ids = definition["model"]["vocab"]
    definition["added_tokens"] = [token | {"id": ids[token["content"]]} for token in markers]
    definition["post_processor"] = _renumbered(source.definition["post_processor"], ids)
    roles = {role: source.names[i] for role, i in source.roles.items()}
    return Vocabulary(json.dumps(definition), roles, source.options)


def _renumbered(post_processor: Json | None, ids: dict[str, int]) -> Json | None:
    """Post-processors hold the literal ids of the tokens that they add."""
    post_processor = copy.deepcopy(post_processor)
    for part in components(post_processor):
        for added in part.get("special_tokens", {}).values():
            added["ids"] = [ids[name] for name in added["tokens"]]
        for role in {"cls", "sep"} & part.keys():
            part[role][1] = ids[part[role][0]]
    return post_processor
