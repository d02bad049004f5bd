"""Text that a tokenizer reads as its unknown token. One token for a whole word looks like good compression."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.mixture import size_in_bytes, within_budget
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MOST_UNKNOWN = 0.05
_SAMPLE_BYTES = 200_000


def token_costs(vocabulary: Vocabulary, text: str) -> np.ndarray:
    """One for each token. An unknown one costs what fallback bytes would: a token for each byte that it hides."""
    encoding = vocabulary.tokenizer.encode(text, add_special_tokens=False)
    costs, offsets = np.ones(len(encoding), np.int64), encoding.offsets
    for i in np.flatnonzero(np.array(encoding.ids) == vocabulary.unknown):
        costs[i] = max(1, len(text[slice(*offsets[i])].encode()))
    return costs


def count_tokens(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    """With unknown tokens at their cost."""
    known, hidden = _count(vocabulary, texts)
    return known + hidden


def unknown_share(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    """Of the texts' bytes."""
    return _count(vocabulary, texts)[1] / max(1, size_in_bytes(texts))


def _count(vocabulary: Vocabulary, texts: Sequence[str]) -> tuple[int, int]:
    """The known tokens, and the bytes behind the others."""
    known = hidden = 0
    for text, ids in zip(texts, vocabulary.encode(texts), strict=True):
        is_unknown = ids == vocabulary.unknown
        known += len(ids) - int(is_unknown.sum())
        hidden += int(token_costs(vocabulary, text)[is_unknown].sum()) if is_unknown.any() else 0
    return known, hidden


def why_unteachable(source: Vocabulary, kind: str, texts: Sequence[str]) -> str | None:
    """A language model learns from the text itself. Any other has only its source's outputs to go by."""
    if kind in LANGUAGE_MODELS or source.unknown is None:
        return None
    if (share := unknown_share(source, within_budget(texts, _SAMPLE_BYTES))) <= _MOST_UNKNOWN:
        return None
    return (
        f"This model reads {share:.0%} of the text as {source.names[source.unknown]}, and a new tokenizer cannot mend "
        "that: a model of this kind is taught by its source's outputs, and the source never sees those characters. "
        "Start from a model that reads them, such as mT5 for T5 or XLM-R for BERT. Or set tokenizer.mode to extend "
        "and train.tokens to 0, which gives it the tokens, and fine-tune the export on labelled text of your own."
    )


def check_teachable(source: Vocabulary, kind: str, texts: Sequence[str]) -> None:
    if reason := why_unteachable(source, kind, texts):
        raise InputError(reason)
