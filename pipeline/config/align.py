"""The `align` keys."""

from typing import Literal

from tokengraft.pipeline.config.section import Count, Name, Positive, Section


class CooccurrenceSettings(Section):
    assignment: Literal["nearest", "one_to_one"] = "nearest"
    dimensions: Count = 300
    epochs: Count = 15


class TranslationSettings(Section):
    min_count: Positive = 10
    """Word pairs that are aligned less often than this are dropped."""


class AlignSettings(Section):
    encoder: Name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    neighbours: Count = 3
    cooccurrence: CooccurrenceSettings = CooccurrenceSettings()
    translations: TranslationSettings = TranslationSettings()
    sample_mb: Positive = 64
