"""How nearly a task model gives the right answers: its source's, or those of a labelled file."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from tokengraft.pipeline.corpus.read import format_of, read_records
from tokengraft.pipeline.corpus.readers.records import Broken, folded
from tokengraft.pipeline.evaluate.intervals import bootstrap, ratio
from tokengraft.pipeline.evaluate.judgments import printed_list
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.hub.model_config import CANDIDATES
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, overlap
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json

Answers = Sequence[Any]
"""For each input, what the kind of model gives: a vector, a score, labels or text."""

_NEIGHBOURS = 10
_QUERIES = 1024
_ROUNDING = 1e-4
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


def agreement(kind: str, result: Answers, source: Answers) -> Figures:
    """A kind that has no entry is judged as a classifier is, by whether its answers are equal."""
    return _AGREEMENT.get(kind, _labels)(result, source)


def moved_most(kind: str, source: Json, result: Json, count: int) -> list[Json]:
    """The `inputs` whose `answers`, which are vectors or scores, lie furthest from the source's."""
    old, new = source["answers"], result["answers"]
    if kind == "embedding":
        moves = 1 - (_unit_length(old) * _unit_length(new)).sum(1)
        rows = [{"cosine": round(1 - float(move), 4)} for move in moves]
    else:
        moves = np.abs(np.subtract(new, old))
        rows = [{"source": round(a, 4), "trained": round(b, 4)} for a, b in zip(old, new, strict=True)]
    furthest = np.argsort(-moves, kind="stable")[:count]
    return [{"input": source["inputs"][i]} | rows[i] for i in furthest if moves[i] > _ROUNDING]


@dataclass(frozen=True)
class Labelled:
    kind: str
    inputs: list[Input]
    truths: Answers

    @classmethod
    def read(cls, path: Path, kind: str, labels: dict[int, str], encoding: str) -> "Labelled":
        """`labels` is the model's id2label."""
        if kind not in _COLUMNS:
            raise InputError(f"No labelled file can be scored for a {kind} model; remove eval.labelled.")
        if not path.is_file():
            raise InputError(f"eval.labelled is {path}, which is no file; name one file.")
        inputs, truths = [], []
        for number, record in read_records(path, format_of(path, encoding), encoding, ()):
            if record is None:  # a blank row
                continue
            try:
                one, truth = _parse(record, kind, labels)
            except Broken as problem:
                raise InputError(f"eval.labelled: {path}, record {number} {problem}.") from None
            inputs.append(one)
            truths.append(truth)
        if not inputs:
            raise InputError(f"eval.labelled is {path}, which holds no record; name a file that does.")
        return cls(kind, inputs, truths)

    def score(self, task: TaskAdapter) -> Figures:
        if self.kind == "embedding":
            sides = [Input(one.text) for one in self.inputs], [Input(one.pair or "") for one in self.inputs]
            first, second = (_unit_length(task.answer_all(side, "scoring labels")) for side in sides)
            return _spearman((first * second).sum(1), self.truths)
        answers = task.answer_all(self.inputs, "scoring labels")
        if self.kind == "reranker":
            return _spearman(np.array(answers), self.truths)
        pairs = list(zip(answers, self.truths, strict=True))
        if self.kind == "classifier":
            return ratio("accuracy", [set(_listed(answer)) == set(truth) for answer, truth in pairs])
        if self.kind == "tagger":
            right = [sum(a == b for a, b in zip(*pair, strict=True)) for pair in pairs]
            return ratio("word_accuracy", right, list(map(len, self.truths)))
        exact = [_plain(answer) in map(_plain, truth) for answer, truth in pairs]
        near = [max(overlap(answer, one) for one in truth) for answer, truth in pairs]
        return ratio("exact_match", exact) | ratio("text_overlap", near)


def _vectors(result: Answers, source: Answers) -> Figures:
    new, old = _unit_length(result), _unit_length(source)
    count, queries = min(_NEIGHBOURS, len(new) - 1), np.arange(len(new))[:: len(new) // _QUERIES + 1]

    def nearest(vectors: np.ndarray) -> np.ndarray:
        similarity = vectors[queries] @ vectors.T
        similarity[np.arange(len(queries)), queries] = -np.inf
        return np.argsort(-similarity, axis=1, kind="stable")[:, :count]

    shared = (nearest(new)[:, :, None] == nearest(old)[:, None]).sum((1, 2))
    return ratio("cosine", (new * old).sum(1)) | ratio("same_neighbours", shared, count)


def _rankings(result: Answers, source: Answers) -> Figures:
    queries = [slice(i, i + CANDIDATES) for i in range(0, len(result), CANDIDATES)]
    groups = [(np.array(result[query]), np.array(source[query])) for query in queries]
    alike = [np.triu(np.sign(a[:, None] - a) == np.sign(b[:, None] - b), 1).sum() for a, b in groups]
    pairs = [len(a) * (len(a) - 1) / 2 for a, _ in groups]
    return ratio("same_order", alike, pairs) | ratio("same_best", [a.argmax() == b.argmax() for a, b in groups])


def _labels(result: Answers, source: Answers) -> Figures:
    return ratio("same_labels", [a == b for a, b in zip(result, source, strict=True)])


def _word_labels(result: Answers, source: Answers) -> Figures:
    """Most words have the commonest label, so the others are also counted by themselves."""
    pairs = [[(a, b) for a, b in zip(*rows, strict=True) if b is not None] for rows in zip(result, source, strict=True)]
    usual = Counter(b for row in pairs for _, b in row).most_common(1)
    marked = [[(a, b) for a, b in row if {a, b} != {usual[0][0]}] for row in pairs]
    figures: Figures = {}
    for name, rows in (("same_word_labels", pairs), ("same_rarer_labels", marked)):
        if any(rows):
            figures |= ratio(name, [sum(a == b for a, b in row) for row in rows], list(map(len, rows)))
    return figures


def _texts(name: str, result: Answers, source: Answers) -> Figures:
    pairs = list(zip(result, source, strict=True))
    return ratio(name, [a == b for a, b in pairs]) | ratio("text_overlap", [overlap(*pair) for pair in pairs])


_AGREEMENT: dict[str, Callable[[Answers, Answers], Figures]] = {
    "embedding": _vectors,
    "reranker": _rankings,
    "tagger": _word_labels,
    "spans": partial(_texts, "same_spans"),
    "seq2seq": partial(_texts, "same_outputs"),
}


def _unit_length(vectors: Answers) -> np.ndarray:
    array = np.array(vectors, np.float32)
    return array / (np.linalg.norm(array, axis=1, keepdims=True) + 1e-12)


def _parse(record: object, kind: str, labels: dict[int, str]) -> tuple[Input, object]:
    if not isinstance(record, dict):
        raise (
            record
            if isinstance(record, Broken)
            else Broken(f"has no columns; give it {_COLUMNS[kind][0][0]} and the truth")
        )
    cells: Json = {folded(str(key)): value for key, value in record.items() if value not in (None, "")}

    def cell(names: tuple[str, ...]) -> Any:
        found = next((cells[name] for name in names if name in cells), None)
        if found is None and names and not (kind == "classifier" and names is _SECOND):
            raise Broken(f"has none of the columns {', '.join(names)}; fill in or rename one")
        return found

    text, pair, truth = map(cell, _COLUMNS[kind])
    if kind == "tagger":
        words, tags = ([str(part) for part in _listed(value, split=True)] for value in (text, truth))
        if len(words) != len(tags):
            raise Broken(f"has {len(words)} words but {len(tags)} labels; give one for each")
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        spans = [(start, start + len(word)) for word, start in zip(words, starts, strict=False)]
        return Input(" ".join(words), words=spans), [_label(tag, labels) for tag in tags]
    one = Input(str(text), None if pair is None else str(pair))
    if kind == "classifier":
        return one, [_label(part, labels) for part in _listed(truth)]
    if kind in ("embedding", "reranker"):
        with suppress(TypeError, ValueError):
            if np.isfinite(score := float(truth)):
                return one, score
        raise Broken(f"has the score {truth!r}; give a number, with a point for decimals")
    answers = truth.get("text") if isinstance(truth, dict) else truth  # as SQuAD has them
    return one, [str(part) for part in (answers if isinstance(answers, list) else [answers])] or [""]


def _listed(value: Any, split: bool = False) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        value = printed_list(value)
    return value if isinstance(value, list) else str(value).split() if split else [value]


def _label(given: object, labels: dict[int, str]) -> str:
    known = {str(i): name for i, name in labels.items()} | {str(name).casefold(): name for name in labels.values()}
    if (key := str(given).strip().casefold().removesuffix(".0")) not in known:
        some = ", ".join(list(labels.values())[:12])
        raise Broken(f"has the label {given!r}; use the model's, or their numbers: {some}")
    return known[key]


def _plain(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _spearman(scores: np.ndarray, truths: Answers) -> Figures:
    from scipy.stats import rankdata

    def correlation(pick: np.ndarray) -> float:
        a, b = (rankdata(np.asarray(part)[pick]) - (len(pick) + 1) / 2 for part in (scores, truths))
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-12))

    return bootstrap("spearman", partial(np.apply_along_axis, correlation, 1), len(scores))
