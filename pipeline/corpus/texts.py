"""The text that signals, initializers and training may learn from. It never holds the test split."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Texts:
    train: Sequence[str] = ()
    validation: Sequence[str] = ()
    retain: Sequence[str] = ()
    """What the model must not forget."""
    retain_validation: Sequence[str] = ()
    parallel: Sequence[tuple[str, str]] = ()
    """Sentences in the language that the model knows, each with its translation."""
