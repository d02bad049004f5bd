"""How well a tokenizer suits a text, and what to warn of."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.mixture import count_tokens
from tokengraft.pipeline.tokenizer.pretokenizers import cuts_digits, digit_groups
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_DROPPED_SHOWN = 20

WORTHWHILE_SAVING = 0.1
KNOWN_BELOW_SAVING = 0.35
"""A tokenizer that a fresh one beats by less than this was trained on such text, and so was its model."""


def bytes_per_token(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    return sum(len(text.encode()) for text in texts) / max(1, count_tokens(vocabulary, texts))


def count_lossy(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    """Texts that do not come back from their ids, a space in front aside."""
    decoded = map(vocabulary.decode, vocabulary.encode(texts))
    return sum(back.lstrip(" ") != text.lstrip(" ") for back, text in zip(decoded, texts, strict=True))


def dropped_characters(vocabulary: Vocabulary, texts: Sequence[str]) -> dict[str, int]:
    """The characters that most often fail to come back from their ids."""
    dropped: Counter[str] = Counter()
    for back, text in zip(map(vocabulary.decode, vocabulary.encode(texts)), texts, strict=True):
        if back != text:
            dropped += Counter(text.lstrip(" ")) - Counter(back)
    return dict(dropped.most_common(_DROPPED_SHOWN))


def compare_tokenizers(source: Vocabulary, target: Vocabulary, texts: Sequence[str]) -> Json:
    report: Json = {
        name: {
            "family": vocabulary.family,
            "vocab_size": len(vocabulary),
            "bytes_per_token": round(bytes_per_token(vocabulary, texts), 3),
            "lossy_documents": count_lossy(vocabulary, texts),
            "digit_groups": digit_groups(vocabulary),
        }
        for name, vocabulary in (("source", source), ("target", target))
    }
    # A small new vocabulary may just have learned no numbers, under the very rule that the source has.
    same_rule = report["source"]["digit_groups"] is None and target.spelling.byte_level and not cuts_digits(target)
    if report["source"]["digit_groups"] != report["target"]["digit_groups"] and not same_rule:
        log.warning("The two tokenizers group digits differently, which is known to damage arithmetic.")
    # An encoder's own normalizer changes text, and that is how the model has always read it.
    is_as_before = not source.reads_bytes and target.family == source.family
    is_as_before &= report["target"]["lossy_documents"] <= report["source"]["lossy_documents"]
    if (lossy := report["target"]["lossy_documents"]) and not is_as_before:
        dropped = report["target"]["dropped_characters"] = dropped_characters(target, texts)
        listed = ", ".join(f"{character!r} × {count}" for character, count in list(dropped.items())[:5])
        log.warning(
            "The target tokenizer changes or drops text in %d of %d validation documents%s.",
            lossy,
            len(texts),
            f"; it loses {listed}" if listed else "",
        )
    if target.family == "WordPiece" and source.family != "WordPiece":
        log.warning(
            "WordPiece cannot be lossless: it drops line ends, indentation and the spacing around punctuation, "
            "and every word with a character that it lacks."
        )
    return report


def compare_by_text(source: Vocabulary, target: Vocabulary, texts: Mapping[str, Sequence[str]]) -> Json:
    """Both tokenizers' bytes per token on each named text."""
    return {
        name: {
            side: {"bytes_per_token": round(bytes_per_token(vocabulary, documents), 3)}
            for side, vocabulary in (("source", source), ("target", target))
        }
        for name, documents in texts.items()
        if documents
    }


def trace_markers(source: Vocabulary, target: Vocabulary) -> Json:
    """The source token whose row each token with a role gets (None: a new row), and the source's markers left over."""
    shared = match_shared(source, target)
    origins = {target.names[i]: source.names[shared[i]] if shared[i] >= 0 else None for i in target.roles.values()}
    left_over = sorted(source.added.keys() - set(shared.tolist()))
    return {
        "special_tokens": origins,
        "unmapped_markers": [source.names[i] for i in left_over if source.tokens[i].strip()],
    }


def saving(source: Vocabulary, target: Vocabulary, texts: Sequence[str]) -> float:
    """The share of the source's tokens that the target does without."""
    before, after = (count_tokens(vocabulary, texts) for vocabulary in (source, target))
    return 1 - after / max(1, before)
