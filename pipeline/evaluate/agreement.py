"""How nearly two task models give the same answers, and their scores side by side."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokengraft.pipeline.evaluate.passages import summary
from tokengraft.pipeline.hub.model_config import CANDIDATES
from tokengraft.pipeline.model.overlap import overlap
from tokengraft.pipeline.system.files import Json

# How nearly two models of one kind give the same answers, and how often a model gives the true ones.

Shares = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]
"""For each input, a sum and what it is a sum over."""

_NEIGHBOURS = 10
_QUERIES = 1024


def agreement(kind: str, ours: Sequence[Any], theirs: Sequence[Any]) -> Json:
    """The first measure is the kind's headline."""
    return {
        key: value
        for name, shares in _MEASURES[kind](ours, theirs).items()
        for key, value in summary(name, *shares).items()
    }


def unit_length(vectors: Sequence[Any]) -> np.ndarray:
    array = np.array(vectors, np.float32)
    return array / (np.linalg.norm(array, axis=1, keepdims=True) + 1e-12)


def _each(values: Sequence[float] | np.ndarray) -> Shares:
    return values, np.ones(len(values))


def _vectors(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Shares]:
    own, other = unit_length(ours), unit_length(theirs)
    count, queries = min(_NEIGHBOURS, len(own) - 1), np.arange(len(own))[:: len(own) // _QUERIES + 1]

    def nearest(vectors: np.ndarray) -> np.ndarray:
        similarity = vectors[queries] @ vectors.T
        similarity[np.arange(len(queries)), queries] = -np.inf
        return np.argsort(-similarity, axis=1, kind="stable")[:, :count]

    shared = (nearest(own)[:, :, None] == nearest(other)[:, None]).sum((1, 2))
    return {"cosine": _each((own * other).sum(1)), "same_neighbours": (shared, np.full(len(shared), count))}


def _scores(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Shares]:
    groups = [
        (np.array(ours[i : i + CANDIDATES]), np.array(theirs[i : i + CANDIDATES]))
        for i in range(0, len(ours), CANDIDATES)
    ]
    alike = [np.triu(np.sign(a[:, None] - a) == np.sign(b[:, None] - b), 1).sum() for a, b in groups]
    return {
        "same_order": (alike, [len(a) * (len(a) - 1) / 2 for a, _ in groups]),
        "same_best": _each([a.argmax() == b.argmax() for a, b in groups]),
    }


def _labels(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Shares]:
    return {"same_labels": _each([a == b for a, b in zip(ours, theirs, strict=True)])}


def _word_labels(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Shares]:
    """Most words have the commonest label, so the others are also counted by themselves."""
    pairs = [[(a, b) for a, b in zip(*rows, strict=True) if b is not None] for rows in zip(ours, theirs, strict=True)]
    usual = Counter(b for row in pairs for _, b in row).most_common(1)
    marked = [[(a, b) for a, b in row if {a, b} != {usual[0][0]}] for row in pairs]
    return {
        name: ([sum(a == b for a, b in row) for row in rows], list(map(len, rows)))
        for name, rows in (("same_word_labels", pairs), ("same_rarer_labels", marked))
        if any(rows)
    }


def _texts(name: str) -> Callable[[Sequence[Any], Sequence[Any]], dict[str, Shares]]:
    def measure(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Shares]:
        pairs = list(zip(ours, theirs, strict=True))
        return {name: _each([a == b for a, b in pairs]), "text_overlap": _each([overlap(*pair) for pair in pairs])}

    return measure


_MEASURES = {
    "embedding": _vectors,
    "reranker": _scores,
    "classifier": _labels,
    "tagger": _word_labels,
    "spans": _texts("same_spans"),
    "seq2seq": _texts("same_outputs"),
}


# Task models' scores side by side, each with its agreement with the source.

_SHOWN = 6


def compare_tasks(kind: str, scores: dict[str, Json]) -> Json:
    """`scores` holds `source`, `init` and `trained`."""
    source = scores["source"]
    metrics: Json = {"kind": kind}
    for name, own in scores.items():
        others = {key: _against(kind, part, source["others"][key]) for key, part in own["others"].items()}
        languages = {key.removeprefix("language:"): part for key, part in others.items() if key.startswith("language:")}
        metrics[name] = _against(kind, own, source) | {key: others.get(key) for key in ("retain", "beyond")}
        metrics[name] |= {"languages": languages} if languages else {}
    if kind not in ("embedding", "reranker"):
        rows = zip(source["inputs"], source["answers"], scores["trained"]["answers"], strict=True)
        changed = [{"input": asked, "source": old, "trained": new} for asked, old, new in rows if old != new]
        metrics["changed_answers"] = changed[:: len(changed) // _SHOWN + 1]
    return metrics


def _against(kind: str, own: Json, source: Json) -> Json:
    kept = {key: value for key, value in own.items() if key not in ("inputs", "answers", "others")}
    return kept | {"agreement": agreement(kind, own["answers"], source["answers"])}
