"""Everything that is measured of one task model, with or without labels."""

import ast
import hashlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokengraft.pipeline.config.stages import EvalSettings
from tokengraft.pipeline.corpus.read import format_of, read_records
from tokengraft.pipeline.corpus.readers.records import Broken, folded
from tokengraft.pipeline.data.token_files import sentences_in, spread_sentences
from tokengraft.pipeline.evaluate.agreement import unit_length
from tokengraft.pipeline.evaluate.passages import Costs, estimate, summary
from tokengraft.pipeline.evaluate.score import hardware_of
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.model.adapters.seq2seq import Seq2Seq
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, by_length, query_from
from tokengraft.pipeline.model.overlap import overlap
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.prune import Prior
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Inputs from beyond the corpus's domain, with no labels or downloads. Test text shares the corpus's blind spots.

_PROBES = 1024


def beyond_corpus(source: Vocabulary, train: Sequence[str], test: Sequence[str]) -> list[str]:
    """As short as queries are: a few words of test text, then a token drawn from the language at large."""
    phrases = list(map(query_from, spread_sentences(test, _PROBES)))
    chances = Prior(source).language(np.bincount(source.stream(train), minlength=len(source)))
    drawn = np.random.default_rng(0).choice(len(source), len(phrases), p=chances)
    return [phrase + (source.texts[i] or "") for phrase, i in zip(phrases, drawn, strict=True)]


# A file of inputs with their true answers, and a model's score on it.

_FIRST = ("text", "sentence", "sentence1", "premise", "query", "text1")
_SECOND = ("text_pair", "sentence2", "hypothesis", "passage", "text2")
_COLUMNS = {
    "embedding": (_FIRST, _SECOND, ("score", "label")),
    "reranker": (_FIRST, _SECOND, ("score", "label")),
    "classifier": (_FIRST, _SECOND, ("label", "labels")),
    "tagger": (("tokens", "words"), (), ("labels", "tags", "ner_tags")),
    "spans": (("question",), ("context",), ("answer", "answers")),
    "seq2seq": (("text", "input", "source"), (), ("target", "output", "summary")),
}
"""By kind: the names that the text, its pair and the truth may have."""


@dataclass(frozen=True)
class Labelled:
    kind: str
    inputs: list[Input]
    truths: list[Any]

    @classmethod
    def read(cls, path: Path, kind: str, labels: dict[int, str], encoding: str) -> "Labelled":
        """`labels` is the model's id2label."""
        inputs, truths = [], []
        if not path.is_file():
            raise InputError(f"eval.labelled is {path}, which is no file; name one file.")
        named = (*_COLUMNS[kind][0], *_COLUMNS[kind][2])
        for number, record in read_records(path, format_of(path, encoding), encoding, ()):
            try:
                if not isinstance(record, dict):
                    raise (
                        record
                        if isinstance(record, Broken)
                        else Broken(f"has no columns; give it {named[0]} and the truth")
                    )
                one, truth = _parse({folded(str(key)): value for key, value in record.items()}, kind, labels)
            except Broken as problem:
                raise InputError(f"eval.labelled: {path}, record {number} {problem}.") from None
            inputs.append(one)
            truths.append(truth)
        if not inputs:
            raise InputError(f"eval.labelled is {path}, which holds no record; name a file that does.")
        return cls(kind, inputs, truths)

    def score(self, task: TaskAdapter) -> Json:
        truths, ones = self.truths, np.ones(len(self.truths))
        if self.kind == "embedding":
            first, second = (
                unit_length(task.answer_all([Input(one[side] or "") for one in self.inputs], "scoring labels"))  # type: ignore[arg-type]
                for side in (0, 1)
            )
            return _spearman((first * second).sum(1), truths)
        answers = task.answer_all(self.inputs, "scoring labels")
        if self.kind == "reranker":
            return _spearman(np.array(answers), truths)
        pairs = list(zip(answers, truths, strict=True))
        if self.kind == "classifier":
            return summary("accuracy", [set(_listed(answer)) == set(truth) for answer, truth in pairs], ones)
        if self.kind == "tagger":
            right = [sum(a == b for a, b in zip(*pair, strict=True)) for pair in pairs]
            return summary("word_accuracy", right, list(map(len, truths)))
        exact = [_plain(answer) in map(_plain, truth) for answer, truth in pairs]
        near = [max(overlap(answer, one) for one in truth) for answer, truth in pairs]
        return summary("exact_match", exact, ones) | summary("text_overlap", near, ones)


def _parse(record: Json, kind: str, labels: dict[int, str]) -> tuple[Input, Any]:
    text, pair, truth = (
        next((record[n] for n in names if record.get(n) not in (None, "")), None) for names in _COLUMNS[kind]
    )
    for value, names, is_needed in zip(
        (text, pair, truth), _COLUMNS[kind], (True, kind != "classifier", True), strict=True
    ):
        if value is None and names and is_needed:
            raise Broken(f"has none of the columns {', '.join(names)}; fill in or rename one")
    if kind == "tagger":
        words, tags = ([str(part) for part in _listed(value, split=True)] for value in (text, truth))
        if len(words) != len(tags):
            raise Broken(f"has {len(words)} words but {len(tags)} labels; give one for each")
        spans = [
            (end - len(word) - 1, end - 1)
            for word, end in zip(words, accumulate(len(w) + 1 for w in words), strict=True)
        ]
        return Input(" ".join(words), words=spans), [_label(tag, labels) for tag in tags]
    one = Input(str(text), None if pair is None else str(pair))
    if kind == "classifier":
        return one, [_label(part, labels) for part in _listed(truth)]
    if kind in ("embedding", "reranker"):
        with suppress(TypeError, ValueError):
            if np.isfinite(score := float(truth)):  # type: ignore[arg-type]
                return one, score
        raise Broken(f"has the score {truth!r}; give a number, with a point for decimals")
    answers = truth.get("text") if isinstance(truth, dict) else truth  # as SQuAD has them
    return one, [str(part) for part in (answers if isinstance(answers, list) else [answers])] or [""]


def _listed(value: Any, split: bool = False) -> list[Any]:
    """A table's cell holds a list as its printed form."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    return value if isinstance(value, list) else str(value).split() if split else [value]


def _label(given: Any, labels: dict[int, str]) -> str:
    known = {str(i): name for i, name in labels.items()} | {str(name).casefold(): name for name in labels.values()}
    if (key := str(given).strip().casefold().removesuffix(".0")) not in known:
        raise Broken(
            f"has the label {given!r}; use the model's, or their numbers: {', '.join(list(labels.values())[:12])}"
        )
    return known[key]


def _plain(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _spearman(scores: np.ndarray, truths: Sequence[float]) -> Json:
    from scipy.stats import rankdata

    def correlation(pick: np.ndarray) -> float:
        a, b = (rankdata(np.asarray(part)[pick]) - (len(pick) + 1) / 2 for part in (scores, truths))
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-12))

    return estimate("spearman", partial(np.apply_along_axis, correlation, 1), len(scores))


# Everything that is measured of one task model. Its answers are kept, to be set against another's.

_SENTENCES_PER_PASSAGE = 8


def score_task(
    task: TaskAdapter, folder: Path, test: Sequence[str], others: Mapping[str, Sequence[str]], settings: EvalSettings
) -> Json:
    """`others` is further test text by name: the retained text, each language's, and probes beyond the corpus."""
    task.answer_all(task.inputs(spread_sentences(test, 2)), "warming up")
    scores = _answer(task, test, settings) | {
        "parameters": task.model.num_parameters(),
        "file_bytes": sum(path.stat().st_size for path in listed_files(folder)),
    }
    return scores | {"others": {name: _answer(task, texts, settings) for name, texts in others.items() if texts}}


def _answer(task: TaskAdapter, documents: Sequence[str], settings: EvalSettings) -> Json:
    if isinstance(settings.passages, int):
        sentences = spread_sentences(documents, _SENTENCES_PER_PASSAGE * settings.passages)
    else:
        sentences = list(sentences_in(documents))
    inputs, began = task.inputs(sentences), time.perf_counter()
    answers = task.answer_all(inputs, "answering")
    seconds, size = time.perf_counter() - began, sum(len(text.encode()) for text in sentences)
    speed = {"inputs_per_second": round(len(inputs) / seconds, 1), "device": hardware_of(task.model.device)}
    scores = {
        "bits_per_byte": None,
        "perplexity": None,
        "bytes_per_token": round(bytes_per_token(task.vocabulary, sentences), 3),
        "bytes": size,
        "text_sha256": hashlib.sha256(json.dumps(sentences).encode()).hexdigest(),
        "speed": speed,
        "inputs": [list(filter(None, one[:2])) for one in inputs],
        "answers": answers,
    }
    return scores | (_decoder_scores(task, sentences) if isinstance(task, Seq2Seq) else {})


@torch.no_grad()
def _decoder_scores(task: Seq2Seq, sentences: Sequence[str]) -> Json:
    """Of each sentence, when the encoder has read the one before it."""
    inputs = [Input(before, reply=text) for before, text in zip([sentences[-1], *sentences], sentences, strict=False)]
    nats, tokens = [0.0] * len(inputs), 0
    for places in track(by_length(inputs), "scoring"):
        reply = task.encode([Input(sentences[i]) for i in places])
        chances = task.log_probabilities(task.decode(task.encode([inputs[i] for i in places]), reply), reply)
        tokens += int(reply.mask.sum())
        for i, total in zip(places, chances.sum(1).tolist(), strict=True):
            nats[i] = -total
    costs = Costs(nats, [len(text.encode()) for text in sentences])
    return costs.summary("bits_per_byte") | {"perplexity": round(math.exp(min(sum(nats) / tokens, 700)), 2)}
