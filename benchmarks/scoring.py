"""Language models on the benchmarks' texts, by the product's own scorer. Each score is computed once."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from questions import INSTRUCTION, ask, batches_in
from runner import Bench, Case, digest, read_documents
from transformers import PreTrainedTokenizerFast

from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.score import score_passages
from tokengraft.pipeline.evaluate.scorer import Scorer, answering, echo
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.files import replacing
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.surprisal import choose_start
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.read_only import written_part
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_PASSAGES, _QUIZZED = 24, 10
Value = TypeVar("Value")


def passages_of(text: Path) -> list[str]:
    return choose_passages(read_documents(text), _PASSAGES)


@dataclass(frozen=True)
class Scores:
    """Of one model, in fp32. It is loaded only for a score that is not in `cache`."""

    folder: Path
    cache: Path
    start: str | None = None
    """What text is read after, if not the start token."""
    unmerged: Path | None = None
    """Whose written tokens it generates. A passage's first half is then the prompt, and only the second is scored."""

    @classmethod
    def of_source(cls, bench: Bench, case: Case) -> "Scores":
        folder = fetch(pin_model(case.model, "model"), "weights")
        plain, text = cls(folder, bench.outputs / "scores"), bench.text(case.language, "train")
        start = plain._once("start", text, lambda own: choose_start(plain.scorer.model, plain.vocabulary, own)["text"])
        return replace(plain, start=start, unmerged=folder if case.settings.get("tokenizer.read_only") else None)

    def of(self, folder: Path) -> "Scores":
        """Of another model, which reads text as this one does."""
        return replace(self, folder=folder.resolve())

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.folder).starting_with(self.start)

    def bytes_per_token(self, text: Path) -> float:
        passages = passages_of(text)
        return len("".join(passages).encode()) / sum(map(len, self.vocabulary.encode(passages)))

    def bits_per_byte(self, text: Path) -> float:
        return self._once("text", text, lambda own: score_passages(self.scorer, own)["bits_per_byte"])

    def echo(self, text: Path) -> float:
        return self._once("echo", text, lambda own: echo(self.scorer, own[::3]).bits_per_byte)

    def answering(self, text: Path) -> float:
        return self._once("answering", text, lambda own: answering(self.scorer, own[:_QUIZZED]).bits_per_byte)

    def f1(self, questions: Path) -> list[list[float]]:
        """Of each question, by passage. Each batch is stored by itself, with its answers, so that a run resumes."""
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder)

        def answered(batch: list) -> list:
            return ask(self.scorer.model, tokenizer, batch)

        batches = (
            self._stored(digest("f1", self.folder, INSTRUCTION, batch), partial(answered, batch))
            for batch in batches_in(questions)
        )
        return [[one["f1"] for one in passage] for batch in batches for passage in batch]

    @cached_property
    def scorer(self) -> Scorer:
        model = load_model(self.folder, Runtime.choose("auto", "fp32"))
        return Scorer(model, self.vocabulary, self.unmerged and written_part(read_vocabulary(self.unmerged)))

    def _once(self, name: str, text: Path, measure: Callable[[list[str]], Value]) -> Value:
        """The folder of a run's model, and of a Hub revision, is named by its content."""
        passages = passages_of(text)
        return self._stored(digest(name, self.folder, self.start, self.unmerged, passages), partial(measure, passages))

    def _stored(self, key: str, measure: Callable[[], Value]) -> Value:
        path = self.cache / f"{key}.json"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_text(json.dumps(measure()))
        return json.loads(path.read_text())
