"""transformers.js marks a pair's second text only for a tokenizer class such as BERT's, and otherwise feeds zeros."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tokengraft.pipeline.system.files import read_json, write_json

_PAIR = ("a", "b")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
"""The class makes its normalizer anew, from these keys of tokenizer_config.json."""


def keep_token_types(folder: Path) -> bool:
    """Declares BERT's class, if pairs need it and it is the same tokenizer. False if they need it and it is not."""
    saved, path = Tokenizer.from_file(str(folder / "tokenizer.json")), folder / "tokenizer_config.json"
    if not any(saved.encode(*_PAIR).type_ids):
        return True
    normalizer, config = json.loads(saved.to_str())["normalizer"] or {}, path.read_bytes()
    if normalizer.get("type") != "BertNormalizer" or type(saved.model).__name__ != "WordPiece":
        return False
    options = {key: normalizer[name] for key, name in _BERT_OPTIONS.items()}
    write_json(path, read_json(path) | options | {"tokenizer_class": "BertTokenizerFast"})
    if _behaviour(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer) == _behaviour(
        saved
    ):
        return True
    path.write_bytes(config)
    return False


def _behaviour(tokenizer: Tokenizer) -> list[object]:
    definition, pair = json.loads(tokenizer.to_str()), tokenizer.encode(*_PAIR)
    return [
        *map(definition.get, ("normalizer", "pre_tokenizer", "model")),
        tokenizer.get_vocab(),
        pair.ids,
        pair.type_ids,
    ]
