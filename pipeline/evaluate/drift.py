"""Has a text left its prompt's language? Judged by the corpus's own commonest runs of four bytes."""

from collections.abc import Sequence

import numpy as np
import regex

from tokengraft.pipeline.tokenizer.mixture import within_budget

_SAMPLE_BYTES = 500_000
_COVERED = 0.9
_JUDGED = 160
_FEWEST = 24
# Of real stretches of the language, this share is taken for drift.
_FALSE_ALARMS = 0.03


def _runs(text: str) -> np.ndarray:
    raw = np.frombuffer(regex.sub(r"[^\p{L}\p{M}]+", " ", text.lower()).encode(), np.uint8).astype(np.uint32)
    return raw[:-3] << 24 | raw[1:-2] << 16 | raw[2:-1] << 8 | raw[3:] if len(raw) > 3 else raw[:0]


class Language:
    def __init__(self, texts: Sequence[str]) -> None:
        runs = _runs(" ".join(within_budget(texts, _SAMPLE_BYTES))[:_SAMPLE_BYTES])
        counted, held_out = np.split(runs, [len(runs) * 4 // 5])
        seen, counts = np.unique(counted, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.common = seen[order[counts[order].cumsum() <= _COVERED * len(counted)]]
        stretches = held_out[: len(held_out) // _JUDGED * _JUDGED].reshape(-1, _JUDGED)
        self.least = np.quantile(np.isin(stretches, self.common).mean(1), _FALSE_ALARMS) if len(stretches) else 0.0

    def familiarity(self, text: str) -> float:
        """Of the text's end. A text of few letters is in no other language either."""
        runs = _runs(text)[-_JUDGED:]
        return float(np.isin(runs, self.common).mean()) if len(runs) >= _FEWEST else 1.0


def has_drifted(languages: Sequence[Language], prompt: str, text: str) -> bool:
    own = max(languages, key=lambda language: language.familiarity(prompt))
    return bool(own.familiarity(text) < min(own.least, 0.9 * own.familiarity(prompt)))
