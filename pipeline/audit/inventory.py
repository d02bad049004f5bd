"""What a vocabulary holds, whatever the text."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.merge_graph import unreachable
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_EXAMPLES = 10
_SCRIPT_NAMES = {"Cjk": "Han", "Ideographic": "Han", "Katakana-Hiragana": "Katakana"}
_NO_SCRIPT = {"Modifier", "Feminine", "Masculine", "Micro", "Mathematical", "Superscript", "Script", "Double-Struck"}


def describe_vocabulary(vocabulary: Vocabulary) -> Json:
    partial = (vocabulary.lengths > 1) & np.array([text is None for text in vocabulary.texts])
    scripts = Counter(script_of(text) for text in vocabulary.texts if text is not None)
    missing = vocabulary.missing_bytes
    return {
        "family": vocabulary.family,
        "vocab_size": len(vocabulary),
        "special_tokens": int(vocabulary.special.sum()),
        "has_chat_template": bool(vocabulary.options.get("chat_template")),
        "scripts": dict(scripts.most_common()),
        "unreachable": listing(vocabulary, np.flatnonzero(unreachable(vocabulary)).tolist()),
        "partial_utf8": listing(vocabulary, np.flatnonzero(partial).tolist()),
        "missing_bytes": [f"{byte:02X}" for byte in missing],
        "writes_any_text": vocabulary.reads_bytes and set(missing) <= set(NEVER_IN_UTF8),
    }


def listing(vocabulary: Vocabulary, ids: Sequence[int]) -> Json:
    spread = ids[:: max(1, len(ids) // _EXAMPLES)][:_EXAMPLES]
    return {"count": len(ids), "examples": [vocabulary.label(i) for i in spread]}


def script_of(text: str) -> str:
    """The script of its letters: `mixed` for several, `none` for digits, punctuation and space."""
    scripts = set(map(_script_of_character, text)) - {""}
    return scripts.pop() if len(scripts) == 1 else "mixed" if scripts else "none"


@cache
def _script_of_character(character: str) -> str:
    # The standard library has no script property, but a letter's name begins with its script.
    if not unicodedata.category(character).startswith(("L", "M")):
        return ""
    name = unicodedata.name(character, "").removeprefix("FULLWIDTH ").removeprefix("HALFWIDTH ")
    script = name.partition(" ")[0].title()
    return "" if script in _NO_SCRIPT or script in ("Combining", "Variation") else _SCRIPT_NAMES.get(script, script)
