"""The tokenizers that `replace` starts from: the source's markers and an alphabet."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.editing import renumbered
from tokengraft.pipeline.tokenizer.framing import drops_space_before
from tokengraft.pipeline.tokenizer.words import count_words
from tokengraft.pipeline.vocab.spelling import BYTE_LEVEL
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SPECIAL: Json = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_ALPHABET = sorted(map(BYTE_LEVEL.byte_name, range(256)))
_PRINTABLE_ASCII = [chr(code) for code in range(0x21, 0x7F)]


def carried_markers(source: Vocabulary) -> list[Json]:
    """Special and added tokens, but for whitespace and accented words, which are learned again if they matter,
    and Gemma's unused thousands."""
    known = {i: _SPECIAL | {"content": source.names[i]} for i in source.roles.values()} | source.added

    def is_marker(name: str) -> bool:
        survives_decoding = BYTE_LEVEL.to_bytes(name) == name.encode()
        return survives_decoding and len(name.strip("▁ \t\r\n")) > 1 and not re.fullmatch(r"<unused\d+>", name)

    declared = {*source.listed_tokens, *source.named_tokens.values()}
    return [
        token
        for i, token in sorted(known.items())
        if source.special[i] or token["content"] in declared or is_marker(token["content"])
    ]


def initial_bpe(source: Vocabulary, pretokenizer: Json, normalizer: Json | None = None) -> Vocabulary:
    parts = {
        "normalizer": normalizer,
        "pre_tokenizer": pretokenizer,
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "merges": []},
    }
    return _assemble(source, parts, _ALPHABET, {})


def initial_wordpiece(source: Vocabulary, texts: Sequence[str], size: int | None) -> Vocabulary:
    """Its alphabet is ASCII and the text's commonest characters, in at most half of the room that is left."""
    unknown = source.role_names.get("unk", "[UNK]")
    parts = {
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 200,
        },
    }
    characters: Counter[str] = Counter()
    for word, count in count_words(parts | {"added_tokens": []}, texts).items():
        for name in (word[0], *("##" + character for character in word[1:])):
            characters[name] += count
    alphabet = [*_PRINTABLE_ASCII, *("##" + character for character in _PRINTABLE_ASCII if character.isalnum())]
    room = None if size is None else (size - len(alphabet) - len(carried_markers(source))) // 2
    for name in alphabet:
        del characters[name]
    alphabet += sorted(name for name, _ in characters.most_common(room))
    return _assemble(source, parts, alphabet, {"unk": unknown})


def _assemble(source: Vocabulary, parts: Json, alphabet: list[str], new_roles: dict[str, str]) -> Vocabulary:
    markers = {name: _SPECIAL | {"content": name} for name in new_roles.values() if "unk" not in source.roles}
    carried = carried_markers(source)
    # New tokens begin with their space, so one that the source drops before a marker would be a token by itself.
    spaceless = drops_space_before(source, [token["content"] for token in carried if token["special"]])
    carried = [token | {"lstrip": True} if token["content"] in spaceless else token for token in carried]
    markers = {token["content"]: token for token in carried} | markers
    ids = {name: i for i, name in enumerate(dict.fromkeys([*markers, *alphabet]))}
    definition = parts | {
        "model": parts["model"] | {"vocab": ids},
        "added_tokens": [token | {"id": ids[name]} for name, token in markers.items()],
        "post_processor": renumbered(source.definition["post_processor"], ids),
    }
    roles = source.role_names | new_roles
    # A clean-up would take from decoded text the spaces that the new tokens hold.
    options = {key: value for key, value in source.options.items() if key != "clean_up_tokenization_spaces"}
    return Vocabulary(json.dumps(definition), roles, options)
