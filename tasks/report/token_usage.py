"""A run's tokens: which are new, where their rows came from, and how they cut its text."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokengraft.pipeline.corpus.folder import read_test, read_test_by_language
from tokengraft.pipeline.corpus.split_files import read_groups, sizes_of
from tokengraft.pipeline.evaluate.passages import choose_passages, opening
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.links import Links, load_links
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary
from tokengraft.tasks.records import Record
from tokengraft.tasks.report.labels import stretches
from tokengraft.tasks.stages.init import WEIGHTS

_SAMPLE_BYTES = 1_000_000
_SENTENCES = 3
_SENTENCE_BYTES = 220


@dataclass
class TokenUsage:
    """For a run whose `tokenizer` stage is done."""

    record: Record
    target: Vocabulary

    @cached_property
    def source(self) -> Vocabulary | None:
        """None if it is out of reach, or if only transformers could read it."""
        try:
            folder = self.record.source_folder()
            return read_vocabulary(folder) if folder and (folder / "tokenizer.json").exists() else None
        except (InputError, OSError):
            return None

    @cached_property
    def links(self) -> dict[str, Links]:
        """The signals, then the weights that `init` gave to source rows."""
        aligned, initialized = self.record.artifact("align"), self.record.artifact("init")
        signals = load_links(aligned.folder) if aligned else {}
        weights = load_links(initialized.folder / WEIGHTS) if initialized else {}
        return signals | {f"{side} weights": weights[side] for side in sorted(weights, reverse=True)}

    @cached_property
    def is_new(self) -> np.ndarray:
        if self.source:
            return match_shared(self.source, self.target) < 0
        # A shared token is its own one piece.
        return self.links["pieces"].counts != 1 if "pieces" in self.links else np.ones(len(self.target), bool)

    @cached_property
    def sample(self) -> list[str]:
        """The start of the training text, which is shuffled."""
        corpus = self.record.artifact("corpus")
        table = next(read_groups(corpus.folder / "train.parquet"), None) if corpus else None
        if table is None:
            return []
        count = max(1, int(np.searchsorted(sizes_of(table).cumsum(), _SAMPLE_BYTES)))
        return [opening(text, _SAMPLE_BYTES) for text in table["text"][:count].to_pylist()]

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Of each token in `sample`."""
        return self.count(self.sample)

    def count(self, texts: list[str]) -> np.ndarray:
        ids = np.concatenate([np.zeros(0, np.int64), *self.target.encode(texts)])
        return np.bincount(ids, minlength=len(self.target))

    @cached_property
    def test(self) -> list[str]:
        corpus = self.record.artifact("corpus")
        return read_test(corpus.folder) if corpus else []

    def sentences(self) -> list[Json]:
        """Held-out text as each tokenizer cuts it."""
        corpus, generated = self.record.artifact("corpus"), self.record.artifact("generated")
        retain = self.record.artifact("retain") or (generated if generated != corpus else None)
        languages = read_test_by_language(corpus.folder) if corpus and self.record.workflow.corpus.languages else {}
        texts = [(name, documents, 1) for name, documents in languages.items()] or [("", self.test, _SENTENCES)]
        texts += [("retained text", read_test(retain.folder), 1)] if retain else []
        sides = {"old": self.source, "new": self.target}
        return [
            {"title": title, "sides": {side: stretches(own, text) for side, own in sides.items() if own}}
            for title, documents, count in texts
            for text in choose_passages(documents, count, _SENTENCE_BYTES)
        ]
