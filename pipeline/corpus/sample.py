"""The text that signals, initializers and training may learn from. It never holds the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokengraft.pipeline.vocab.chat import Conversation

FEWEST_HOLDERS = 3
"""What fewer documents hold may be private, such as a key or an address, and is never published."""
_FEWEST_SAMPLED = 32
_NEVER_CUT_BYTES = 1 << 15


def longest_document(budget: float, documents: int) -> int:
    """The bytes that one of so many may take of a sample. A few long ones would fill it, and have little in common."""
    return max(_NEVER_CUT_BYTES, int(budget / min(documents, _FEWEST_SAMPLED)))


def opening(text: str, size: int) -> str:
    return text if 4 * len(text) <= size else text[:size].encode()[:size].decode(errors="ignore")


@dataclass(frozen=True)
class Language:
    train: Sequence[str]
    validation: Sequence[str]
    weight: float = 1.0


@dataclass(frozen=True)
class CorpusSample:
    train: Sequence[str] = ()
    """Of several languages: their documents mixed, with bytes in proportion to their weights."""
    validation: Sequence[str] = ()
    retain: Sequence[str] = ()
    """What the model must not forget."""
    retain_validation: Sequence[str] = ()
    parallel: Sequence[tuple[str, str]] = ()
    """Sentences in the language that the model knows, each with its translation."""
    languages: Mapping[str, Language] = field(default_factory=dict)
    """Empty unless the corpus names several."""
    conversations: Mapping[str, Conversation] = field(default_factory=dict)
    """The messages of each document, in any of the above, that is a conversation; by the document's text."""
    is_sampled: bool = False
    """Whether the corpus has more training text than this."""
