"""A tokenizer as bytes and roles."""

import copy
import json
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.spelling import Spelling, family_of

ROLES = ("eos", "bos", "unk", "pad", "sep", "cls", "mask")
"""In order of precedence, for a token that plays several."""
FIRST_READ_ONLY = "first_read_only_id"
"""A key of tokenizer_config.json."""
_DOCUMENTS_PER_BATCH = 1024
_HOLE = "<no token {}>"
"""No text is read as this: every family cuts at a space, or spells it otherwise."""


class Vocabulary:
    """Token `i` is the bytes `tokens[i]`, whatever family the tokenizer is from."""

    _start: int | None = None

    def __init__(self, serialized: str, roles: dict[str, str], options: Json | None = None) -> None:
        """`serialized` is a tokenizer.json; `roles` names tokens; `options` go to tokenizer_config.json."""
        self.tokenizer, ids = _with_holes_named(Tokenizer.from_str(serialized))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if getattr(self.tokenizer.model, "dropout", None):  # it would make every encoding random
            self.tokenizer.model.dropout = None
        self.options = options or {}
        self.definition: Json = json.loads(self.tokenizer.to_str())
        self.spelling = Spelling.of(self.definition)
        self.roles = {role: ids[roles[role]] for role in ROLES if roles.get(role) in ids}
        self.added: dict[int, Json] = {token["id"]: token for token in self.definition["added_tokens"]}

        self.names = _names(ids)
        self.holes = [i for i, name in enumerate(self.names) if name.startswith(_HOLE[:-3])]
        """Ids that no token has, such as the first of an entry that a file repeats."""
        self.tokens = [
            name.replace("▁", " ").encode() if i in self.added else self.spelling.to_bytes(name)
            for i, name in enumerate(self.names)
        ]
        for i in self.holes:
            self.tokens[i] = b""
        for i, token in self.added.items():
            if token["single_word"] and not token["special"] and self.spelling.continuation_prefix:
                self.tokens[i] = b" " + self.tokens[i]  # as every word's first token has
        self.special = np.zeros(len(self), bool)
        self.special[[*self.roles.values(), *(i for i, token in self.added.items() if token["special"])]] = True
        # A document that mentions <|endoftext|> is text, not a document's end.
        self.tokenizer.encode_special_tokens = True

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def family(self) -> str:
        return family_of(self.definition)

    @property
    def role_names(self) -> dict[str, str]:
        return {role: self.names[i] for role, i in self.roles.items()}

    @property
    def is_chat(self) -> bool:
        """Whether it has a chat template, which is how a chat model is told from a base model."""
        return bool(self.options.get("chat_template"))

    @property
    def translator_class(self) -> str | None:
        """The class that its folder must name, if that chooses the language."""
        return self.options.get("tokenizer_class")

    @property
    def written(self) -> int:
        """How many tokens the model generates. Any others come after them, and are only read."""
        return min(len(self), self.options.get(FIRST_READ_ONLY, len(self)))

    @property
    def reads_bytes(self) -> bool:
        """Whether text that no token spells is encoded byte by byte."""
        return self.spelling.byte_level or bool(self.definition["model"].get("byte_fallback"))

    @property
    def unknown(self) -> int | None:
        """The token that encoding gives for text that no other spells. The files need not name it as a role."""
        model = self.definition["model"]
        return model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))

    @property
    def missing_bytes(self) -> list[int]:
        """Bytes that have no token of their own."""
        return [byte for byte in range(256) if bytes([byte]) not in self.index]

    @property
    def named_tokens(self) -> dict[str, str]:
        """Special tokens that a template or a processor knows by a name that is no role, such as `image_token`."""
        named = self.options.get("extra_special_tokens", {})
        return {key: name for key, name in named.items() if self.tokenizer.token_to_id(name) in self.added}

    @property
    def listed_tokens(self) -> list[str]:
        """Special tokens with neither a role nor a name, which transformers lists as additional."""
        listed = self.options.get("additional_special_tokens", [])
        return [name for name in listed if self.tokenizer.token_to_id(name) in self.added]

    def mark_special(self, ids: list[int]) -> None:
        """Copies of this vocabulary stay as they are."""
        if not self.special[ids].all():
            self.special = self.special | np.isin(np.arange(len(self)), ids)
            for name in ("lengths", "index", "texts"):
                vars(self).pop(name, None)

    def redefined(self, definition: Json) -> "Vocabulary":
        """Another tokenizer.json with the same roles and options."""
        return Vocabulary(json.dumps(definition), self.role_names, self.options)

    def marker_reader(self) -> Tokenizer:
        """A copy of `tokenizer` that reads a special token's text as that token. The large model is shared."""
        reader = Tokenizer(self.tokenizer.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(reader, part, getattr(self.tokenizer, part))
        reader.add_tokens([token for _, token in sorted(self.tokenizer.get_added_tokens_decoder().items())])
        return reader

    @property
    def start(self) -> int:
        """The token that every window of text begins with."""
        declared = self.roles.get("bos", self.roles.get("eos", self.roles.get("cls", 0)))
        return declared if self._start is None else self._start

    def starting_with(self, text: str | None) -> "Vocabulary":
        """With this text's token as `start`, if it has one."""
        started = copy.copy(self)
        started._start = self.index.get(text.encode()) if text else None
        return started

    @property
    def end(self) -> int:
        """The token that follows every document."""
        return self.roles.get("eos", self.roles.get("sep", self.start))

    @cached_property
    def lengths(self) -> np.ndarray:
        """Bytes of text in each token; none in a special one."""
        return np.fromiter(map(len, self.tokens), np.int64, len(self)) * ~self.special

    @cached_property
    def index(self) -> dict[bytes, int]:
        """The ordinary token for given bytes. Of two spellings, the one that encoding would give."""
        ordinary = np.flatnonzero(self.lengths).tolist()
        ordinary.sort(key=lambda i: (not self.spelling.is_fallback(self.names[i]), i in self.added, -i))
        return {self.tokens[i]: i for i in ordinary}

    @cached_property
    def texts(self) -> list[str | None]:
        """Each token as text; None for a special token or a part of a character."""
        return [_as_text(token) if length else None for token, length in zip(self.tokens, self.lengths, strict=True)]

    def label(self, i: int) -> str:
        return self.names[i] if self.special[i] else self.tokens[i].decode(errors="backslashreplace")

    def split(self, raw: bytes) -> list[int]:
        """The tokens that spell these bytes, with no normalizer, pre-tokenizer or added space in the way."""
        if raw in self.index:
            return [self.index[raw]]
        name = self.spelling.to_name(raw).removesuffix(self.spelling.word_end_suffix)  # the model adds it itself
        ids = [piece.id for piece in self.tokenizer.model.tokenize(name)]
        if b"".join(self.tokens[i] for i in ids) == raw and not self.special[ids].any():
            return ids
        ids = self._split_greedily(raw)
        if self.lengths[ids].sum() < len(raw) and self.tokenizer.normalizer and (text := _as_text(raw)):
            # An uncased vocabulary cannot spell " Paris", but its model reads that as " paris".
            space = " " * text.startswith(" ")
            normalized = space + self.tokenizer.normalizer.normalize_str(text).replace("▁", " ").strip(" ")
            return self._split_greedily(normalized.encode()) or ids
        return ids

    def _split_greedily(self, raw: bytes) -> list[int]:
        """Longest match first, passing over bytes that no token holds."""
        ids, start = [], 0
        while start < len(raw):
            end = next((end for end in range(len(raw), start, -1) if raw[start:end] in self.index), None)
            if end is not None:
                ids.append(self.index[raw[start:end]])
            start = end or start + 1
        return ids

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""
        documents: list[np.ndarray] = []
        for start in range(0, len(texts), _DOCUMENTS_PER_BATCH):
            batch = list(texts[start : start + _DOCUMENTS_PER_BATCH])
            encodings = self.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            documents += [np.array(encoding.ids, np.int64) for encoding in encodings]
        return documents

    def stream(self, texts: Sequence[str]) -> np.ndarray:
        """The texts' ids in one array, each document followed by the end token."""
        return self.joined(self.encode(texts))

    def joined(self, documents: Iterable[np.ndarray]) -> np.ndarray:
        """As `stream`, for documents that are already ids."""
        end = np.array([self.end])
        return np.concatenate([end[:0], *(part for ids in documents for part in (ids, end))])

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode([int(i) for i in ids], skip_special_tokens=True)


def _names(ids: dict[str, int]) -> list[str]:
    named = {i: name for name, i in ids.items()}
    return [named[i] if i in named else _HOLE.format(i) for i in range(max(named) + 1)]


def _with_holes_named(tokenizer: Tokenizer) -> tuple[Tokenizer, dict[str, int]]:
    """With its ids. Libraries take the count of tokens for the next free id, and a Unigram model cannot skip one."""
    ids = tokenizer.get_vocab()
    if len(ids) > max(ids.values()) or len(ids) > len(set(ids.values())):
        return tokenizer, ids
    definition, names = json.loads(tokenizer.to_str()), _names(ids)
    model = definition["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [(name, score) for name, (_, score) in zip(names, model["vocab"], strict=False)]
    else:
        model["vocab"] = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    return tokenizer, tokenizer.get_vocab()


def _as_text(token: bytes) -> str | None:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return None
