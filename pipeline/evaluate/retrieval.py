"""Recall and nDCG: a sentence encoder searches all passages, and a reranker orders a keyword search's best."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from tokengraft.pipeline.evaluate.intervals import ratio
from tokengraft.pipeline.evaluate.judgments import Judgments
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, word_spans
from tokengraft.pipeline.system.files import Json

_DEPTH = 10
_RERANKED = 20
MOST_QUERIES = {"embedding": 1000, "reranker": 200}
"""By the kinds that retrieve. Every model of a run reads them all, and a reranker each with many passages."""
_MOST_PASSAGES = 10_000
_BM25_K1, _BM25_B = 1.2, 0.75
_DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}

Ranking = tuple[np.ndarray, np.ndarray]
"""For one query, each candidate's score and its grade."""


@dataclass(frozen=True)
class Retrieval:
    kind: str
    judged: Judgments

    @classmethod
    def read(cls, path: Path, kind: str, encoding: str, whole: bool = False) -> "Retrieval":
        limits = (None, None) if whole else (MOST_QUERIES[kind], _MOST_PASSAGES)
        return cls(kind, Judgments.read(path, encoding, *limits))

    def score(self, task: TaskAdapter) -> Figures:
        if self.kind == "reranker":
            return self._figures(self._reranked(task))
        return self.search(lambda texts: np.array(task.answer_all(list(map(Input, texts)), "searching")), task.settings)

    def search(self, embed: Callable[[list[str]], np.ndarray], settings: Json) -> Figures:
        """With the prompts and the similarity that sentence-transformers would take from these settings."""
        prompts, similarity = settings.get("prompts") or {}, settings.get("similarity_fn_name") or "cosine"

        def vectors(texts: Iterable[str], *names: str) -> np.ndarray:
            prompt = next(filter(None, map(prompts.get, (*names, settings.get("default_prompt_name")))), "")
            found = embed([prompt + text for text in texts]).astype(np.float32)
            return found / (np.linalg.norm(found, axis=1, keepdims=True) + 1e-12) if similarity == "cosine" else found

        passages, metric = vectors(self.judged.passages, "document", "passage", "corpus"), _DISTANCES.get(similarity)
        queries = vectors(self.judged.grades, "query")
        scores = (-cdist([query], passages, metric)[0] if metric else passages @ query for query in queries)
        return self._figures(zip(scores, self._grades(), strict=True))

    def _grades(self) -> Iterator[np.ndarray]:
        """For each query, of every passage. NaN where it is not graded."""
        places = {passage: i for i, passage in enumerate(self.judged.passages)}
        for own in self.judged.grades.values():
            grades = np.full(len(places), np.nan)
            grades[[places[passage] for passage in own]] = list(own.values())
            yield grades

    def _reranked(self, task: TaskAdapter) -> Iterator[Ranking]:
        """The candidates are a query's graded passages and then BM25's, so they are the same for every model."""
        queries, passages, inputs, graded = list(self.judged.grades), self.judged.passages, [], []
        for query, keywords, grades in zip(queries, _bm25(queries, passages), self._grades(), strict=True):
            order = np.lexsort((-keywords, np.isnan(grades), ~(grades > 0)))
            chosen = order[: int((grades > 0).sum()) + _RERANKED]
            inputs += [Input(query, passages[i]) for i in chosen]
            graded.append(grades[chosen])
        scores = np.split(np.array(task.answer_all(inputs, "reranking")), np.cumsum(list(map(len, graded)))[:-1])
        return zip(scores, graded, strict=True)

    def _figures(self, rankings: Iterable[Ranking]) -> Figures:
        ndcg, first, found = np.array([measure(scores, np.nan_to_num(grades)) for scores, grades in rankings]).T
        counts = {"queries": len(ndcg), "passages": len(self.judged.passages)}
        return ratio("ndcg_at_10", ndcg) | ratio("recall_at_1", first) | ratio("recall_at_10", found) | counts


def measure(scores: np.ndarray, grades: np.ndarray) -> tuple[float, float, float]:
    """nDCG@10 with linear gains, as trec_eval has it, and recall at 1 and at 10. A tie counts against the model."""
    depth, scores = min(_DEPTH, len(scores)), np.nan_to_num(scores, nan=-np.inf)
    near = np.flatnonzero(scores >= np.partition(scores, -depth)[-depth])
    gains, ideal = grades[near[np.lexsort((grades[near], -scores[near]))][:depth]], -np.sort(-grades)[:depth]
    discounts, relevant = 1 / np.log2(np.arange(depth) + 2), np.count_nonzero(grades)
    return gains @ discounts / (ideal @ discounts), (gains[0] > 0) / relevant, np.count_nonzero(gains) / relevant


def _bm25(queries: list[str], passages: list[str]) -> Iterator[np.ndarray]:
    """For each query, every passage's score."""
    words = [[text[start:end] for start, end in word_spans(text)] for text in map(str.lower, (*queries, *passages))]
    distinct, columns = np.unique(np.array([word for own in words for word in own], object), return_inverse=True)
    rows = np.repeat(np.arange(len(words)), list(map(len, words)))
    counts = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(words), len(distinct)))
    asked, held = counts[: len(queries)], counts[len(queries) :].tocoo()
    lengths, holders = held.sum(1), np.bincount(held.col, minlength=len(distinct))
    rarity = np.log1p((len(passages) - holders + 0.5) / (holders + 0.5))
    saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / lengths.mean())
    held.data = rarity[held.col] * held.data / (held.data + saturation[held.row])
    by_word = held.T.tocsr()
    return ((asked[[i]] @ by_word).toarray()[0] for i in range(len(queries)))
