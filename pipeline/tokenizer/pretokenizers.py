"""Where text is cut before BPE, as the `pre_tokenizer` part of a tokenizer.json."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import PreTokenizer

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.gguf_pretokenizers import GPT2, QWEN2, QWEN35
from tokengraft.pipeline.vocab.spelling import adds_space, components
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Zero-width joiners sit inside Persian and Indic words, as marks do.
_LETTER = r"\p{L}\p{M}\x{200c}\x{200d}"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
# ByteLevel's own add_prefix_space would put one before every word that an earlier step has cut.
_PREFIX_SPACE = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
_MARKED_WORDS = ("नमस्ते", "தமிழ்", "ที่นี่", "cafe\u0301s")
_MARK_HEAVY_SHARE = 0.005
_AWKWARD_TEXT = "  Two words,\tand 12345 more.\r\n\n 歯 "


def choose_pretokenizer(source: Vocabulary, name: str) -> Json:
    if pattern := {"qwen2": QWEN2, "qwen35": QWEN35}.get(name):
        return _sequence([_split(pattern), _BYTES])
    if name == "source":
        if not source.spelling.byte_level:
            raise InputError(f"pretokenizer: source needs a byte-level source, not {source.family}; set it to auto.")
        return source.definition["pre_tokenizer"]
    # Cutting where the source does keeps the most tokens shared, and its digit groups.
    own = source.definition["pre_tokenizer"]
    steps = [step for part in components(own) for step in _with_marks(part)]
    # A source may have single digits by its merges alone, which new merges would undo.
    same_digits = (len(_cut(_sequence(steps), "1234567")) > 1) == (digit_groups(source) is not None)
    if source.spelling.byte_level and same_digits and _is_sound(_sequence(steps)):
        return _opening_like(own, steps)
    return _opening_like(own, [_split(_words(_digit_pattern(source))), _BYTES])


def across_words(source: Vocabulary, pretokenizer: Json) -> Json:
    """The looser cut that supertokens need: whole phrases, but digits and indentation as `pretokenizer` has them."""
    phrase = r"(?: ?[^\s\p{N}]+)+"
    if digit_groups(source):  # the space before a number would otherwise always be a token by itself
        phrase += r"(?: (?=\p{N}))?"
    if len(_cut(pretokenizer, ".\n")) == 1:  # Llama 3 and Qwen join line ends to punctuation
        phrase += rf"(?:(?<![{_LETTER}])[\r\n]+)?|\s*[\r\n]+"
    else:  # only where no indentation follows, and not after a letter, as in a chat template's "assistant\n"
        phrase += rf"(?:(?<![{_LETTER}])\n+(?=\S))?"
    return _opening_like(pretokenizer, [_split(rf"{_digit_pattern(source)}|{phrase}|\s+(?!\S)|\s+"), _BYTES])


def within_words(source: Vocabulary) -> Json:
    """Where merges may be learned for a SentencePiece source, whose own pipeline may not cut text at all."""
    words = rf"▁?[{_LETTER}]+|{_digit_pattern(source)}|▁?[^▁\s{_LETTER}\p{{N}}]+|▁+(?![^▁])|▁+|\s"
    own = source.definition["pre_tokenizer"]
    return _sequence([*([own] if own else []), _split(words)])


def sparing(pretokenizer: Json | None, term: str) -> Json:
    """The same cuts, but that text which matches `term` is set apart, with the space before it, and left whole."""
    apart, whole = f"[ ▁]?{term}", rf"\A[ ▁]?{term}\z|"
    if len(_cut(pretokenizer, "\n\nb")) == 3:  # GPT-2 parts the last line end from the others only before a word
        apart += rf"|[^\S ](?={term})"
    steps, place = [], 0
    for part in components(pretokenizer):
        kind, pattern = part["type"], part.get("pattern", {}).get("Regex")
        if kind == "Sequence" or part == _PREFIX_SPACE:
            continue
        if kind == "WhitespaceSplit":
            steps.append(_split(rf"(?:{term}|\S)+") | {"behavior": "Removed", "invert": True})
            place = len(steps)
        elif kind == "Metaspace":  # it would put a space before each part of a text that is already cut
            steps.append(part | {"split": False})
            place = len(steps)
            steps += [_split(f"{whole}▁[^▁]*")] if part["split"] else []
        elif kind == "ByteLevel":
            steps += [_split(whole + GPT2), _BYTES] if part["use_regex"] else [_BYTES]
        elif kind == "Digits":
            steps.append(_split(whole + (r"\p{N}" if part["individual_digits"] else r"\p{N}+")))
        else:
            steps.append(part | {"pattern": {"Regex": whole + pattern}} if pattern else part)
    return _opening_like(pretokenizer, [*steps[:place], _split(apart), *steps[place:]])


def parsed(pretokenizer: Json | None) -> PreTokenizer:
    definition = {"pre_tokenizer": pretokenizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return Tokenizer.from_str(json.dumps(definition)).pre_tokenizer


def is_mark_heavy(texts: Sequence[str]) -> bool:
    """Whether combining marks are part of this text's everyday spelling."""
    counts = Counter("".join(text[:500] for text in texts[:: max(1, len(texts) // 500)]))
    marks = sum(count for character, count in counts.items() if unicodedata.category(character).startswith("M"))
    return marks > _MARK_HEAVY_SHARE * counts.total()


def cuts_at_marks(vocabulary: Vocabulary, texts: Sequence[str]) -> bool:
    """Whether it cuts this text's words at combining marks, which limits what any merges can save."""
    own = vocabulary.definition["pre_tokenizer"]
    return vocabulary.spelling.byte_level and not _keeps_marks(own) and is_mark_heavy(texts)


def _keeps_marks(pretokenizer: Json) -> bool:
    return all(len(_cut(pretokenizer, word)) == 1 for word in _MARKED_WORDS)


def digit_groups(vocabulary: Vocabulary) -> list[int] | None:
    """The lengths that a seven-digit number is cut into, or None if merges decide."""
    if cuts_digits(vocabulary):
        return _digits_cut(vocabulary)
    numbers = (token.strip() for token in vocabulary.index if token.strip().isdigit())
    return [1] * 7 if max(map(len, numbers), default=1) == 1 else None


def cuts_digits(vocabulary: Vocabulary) -> bool:
    return len(_digits_cut(vocabulary)) > 1


def _digits_cut(vocabulary: Vocabulary) -> list[int]:
    groups = [sum(map(str.isdigit, part)) for part in _cut(vocabulary.definition["pre_tokenizer"], "1234567")]
    return [length for length in groups if length]


def _digit_pattern(source: Vocabulary) -> str:
    groups = digit_groups(source)
    if groups is None:
        return r" ?\p{N}+"
    longest = max(groups)
    from_right = rf"(?=(?:\p{{N}}{{{longest}}})*(?!\p{{N}}))" if groups[0] < longest else ""
    return rf"\p{{N}}{{1,{longest}}}{from_right}"


def _words(digits: str) -> str:
    """GPT-2's pattern, with marks counted as letters."""
    return rf"'s|'t|'re|'ve|'m|'ll|'d| ?[{_LETTER}]+|{digits}| ?[^\s{_LETTER}\p{{N}}]+|\s+(?!\S)|\s+"


def _with_marks(part: Json) -> list[Json]:
    if part["type"] == "Sequence" or part == _PREFIX_SPACE:
        return []
    if part["type"] == "ByteLevel":
        return [_split(_words(r" ?\p{N}+")), _BYTES] if part["use_regex"] else [_BYTES]
    if pattern := part.get("pattern", {}).get("Regex"):
        pattern = pattern.replace(r"\p{L}+", f"[{_LETTER}]+").replace(r"[^\s\p{L}\p{N}]", rf"[^\s{_LETTER}\p{{N}}]")
        return [part | {"pattern": {"Regex": pattern}}]
    return [part]


def _is_sound(pretokenizer: Json) -> bool:
    """Parts words, keeps marks in them, and loses nothing."""
    whole = len("".join(_cut(pretokenizer, _AWKWARD_TEXT))) == len(_AWKWARD_TEXT.encode())
    return whole and len(_cut(pretokenizer, "two words")) > 1 and _keeps_marks(pretokenizer)


def _cut(pretokenizer: Json | None, text: str) -> list[str]:
    return [part for part, _ in parsed(pretokenizer).pre_tokenize_str(text)] if pretokenizer else [text]


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _opening_like(pretokenizer: Json | None, steps: list[Json]) -> Json:
    return _sequence([_PREFIX_SPACE, *steps] if adds_space(pretokenizer) else steps)


def _sequence(steps: list[Json]) -> Json:
    return {"type": "Sequence", "pretokenizers": steps}
