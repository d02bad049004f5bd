"""The text that signals, initializers and training may learn from. It never holds the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokengraft.pipeline.vocab.chat import Conversation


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
