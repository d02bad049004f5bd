"""Queries with the passages that answer them, from a file of pairs or from a folder in BEIR's layout."""

import ast
import heapq
import json
import logging
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokengraft.pipeline.corpus.paths import RECORD_KINDS, kind_of
from tokengraft.pipeline.corpus.read import format_of, read_records
from tokengraft.pipeline.corpus.readers.records import Broken, folded
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json

log = logging.getLogger(__name__)

# As sentence-transformers, FlagEmbedding, Tevatron and DPR name them.
_QUERY = ("query", "question", "anchor")
_POSITIVE = ("positive", "positives", "pos", "positive_passages", "positive_ctxs")
_PASSAGE = (*_POSITIVE, "passage", "context", "document", "answer")
_NEGATIVE = re.compile(r"(hard_)?neg(atives?)?(_?\d+|_passages|_ctxs)?")
_SCORES = ("score", "scores", "label", "labels", "relevance", "relevant", "is_relevant", "rating", "similarity")
"""With one of these, a record's passage may well be one that does not answer."""
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d}])(\s+(?=['"\d{]))?""")
_ID = ("_id", "id")
# A file with no header has numbered columns: three, or TREC's four.
_QRELS = (("query-id", "query_id", "qid", "1"), ("corpus-id", "corpus_id", "doc_id", "docid"), ("score", "relevance"))
_SPLITS = ("test", "dev", "validation")

Grades = dict[str, float]
"""By passage. Zero marks one that is known not to answer."""


@dataclass(frozen=True)
class Judgments:
    grades: dict[str, Grades]
    """By query. Each has a passage that answers it."""
    passages: list[str]
    """Those that are graded, and others to search among."""

    @classmethod
    def read(cls, path: Path, encoding: str, most_queries: int | None, most_passages: int | None) -> "Judgments":
        """A larger set is sampled by its text, so that its order changes nothing. A query keeps all its passages."""
        others: Iterable[str]
        if path.is_dir():
            grades, others = _read_beir(path, encoding)
        else:
            grades = _read_pairs(path, encoding)
            others = {passage for own in grades.values() for passage in own}
        if not (answered := [query for query, own in grades.items() if any(own.values())]):
            raise InputError(f"eval.labelled is {path}, where no query has a passage that answers it; add some.")
        kept = {query: grades[query] for query in _sample(answered, most_queries)}
        graded = {passage for own in kept.values() for passage in own}
        room = most_passages and max(0, most_passages - len(graded))
        passages = sorted(graded.union(_sample((one for one in others if one not in graded), room)))
        if len(passages) < 2:
            raise InputError(f"eval.labelled is {path}, which has one passage, so nothing can be ranked; add more.")
        return cls(kept, passages)


def holds_judgments(path: Path, encoding: str) -> bool:
    """Otherwise its pairs have scores, which are correlated with the model's."""
    if path.is_dir():
        return True
    names = set(next(_records(path, encoding), (0, {}))[1])
    is_named = not names.isdisjoint((*_QUERY, *_PASSAGE))
    return not names.isdisjoint(_POSITIVE) or (is_named and names.isdisjoint(_SCORES))


def beir_file(folder: Path, name: str) -> Path:
    """`corpus`, `queries` or `qrels`. Of several splits, the test is taken."""
    found = [*folder.glob(f"{name}.*"), *folder.glob(f"{name}/*")]
    files = sorted(path for path in found if kind_of(path) in RECORD_KINDS and not path.name.startswith("."))
    tested = ([path for path in files if path.name.lower().startswith(split)] for split in _SPLITS)
    if len(files := next(filter(None, tested), files)) > 1:
        raise InputError(f"eval.labelled: {files[0]} and {files[1]} could both be the {name}; keep one of them.")
    if not files:
        raise InputError(
            f"eval.labelled is {folder}, which has no {name}; name one file of pairs, or a folder with corpus.jsonl, "
            "queries.jsonl and qrels/test.tsv."
        )
    return files[0]


def printed_list(cell: str) -> Any:
    """A table's cell holds a list as JSON, Python or NumPy prints it. Any other text is returned as it is."""
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError):
        # NumPy leaves out the commas, and Python would then join the strings into one.
        return ast.literal_eval(_ITEM_END.sub(lambda found: found[1] + "," * bool(found[2]), cell))
    return cell


def _read_pairs(path: Path, encoding: str) -> dict[str, Grades]:
    grades: dict[str, Grades] = {}
    for where, cells in _records(path, encoding):
        own = grades.setdefault(_text(_cell(cells, _QUERY, where), where), {})
        for name in filter(_NEGATIVE.fullmatch, cells):
            own |= {passage: own.get(passage, 0.0) for passage in _passages(cells[name], where)}
        own |= dict.fromkeys(_passages(_cell(cells, _PASSAGE, where), where), 1.0)
    return grades


def _read_beir(folder: Path, encoding: str) -> tuple[dict[str, Grades], Iterator[str]]:
    """The corpus may have millions of passages, so it is streamed."""
    corpus, queries, qrels = (beir_file(folder, name) for name in ("corpus", "queries", "qrels"))

    def texts(path: Path) -> Iterator[tuple[str, str]]:
        for where, cells in _records(path, encoding):
            yield _id(_cell(cells, _ID, where)), _text(cells, where)

    asked, judged = dict(texts(queries)), []
    for where, cells in _records(qrels, encoding):
        query = _id(_cell(cells, _QRELS[0], where))
        passage = _id(_cell(cells, (*_QRELS[1], "3" if "4" in cells else "2"), where))
        if query not in asked:
            raise InputError(f"{where} names the query {query!r}, which {queries.name} lacks; add it there.")
        judged.append((asked[query], passage, _grade(_cell(cells, (*_QRELS[2], "4", "3"), where), where)))
    wanted = {passage for _, passage, _ in judged}
    found = {name: text for name, text in texts(corpus) if name in wanted}
    if wanted and not found:
        raise InputError(
            f"eval.labelled: {corpus} has none of the ids in {qrels.name}, such as {min(wanted)!r}; fix them."
        )
    if lacking := wanted - found.keys():  # as in some of BEIR's own sets
        log.warning("%s lacks %d judged passages, such as %r, which are left out.", corpus, len(lacking), min(lacking))
    grades: dict[str, Grades] = {}
    for query, passage, grade in judged:
        if query and (text := found.get(passage)):
            own = grades.setdefault(query, {})
            own[text] = max(grade, own.get(text, 0.0))
    return grades, (text for _, text in texts(corpus) if text)


def _records(path: Path, encoding: str) -> Iterator[tuple[str, Json]]:
    """Each with the words that place it in a message."""
    kind = format_of(path, encoding)
    # A table's header is found by these names. Of Parquet or Arrow, only they would be read.
    known = () if kind in ("parquet", "arrow") else (*_QUERY, *_POSITIVE, *_ID, *_QRELS[0][:-1], "text")
    for number, record in read_records(path, kind, encoding, known):
        where = f"eval.labelled: {path}, record {number}"
        if isinstance(record, dict):
            yield where, {folded(str(name)): value for name, value in record.items()}
        elif record is not None:
            raise InputError(f"{where} {record if isinstance(record, Broken) else 'has no columns; name them'}.")


def _cell(cells: Json, names: Sequence[str], where: str) -> Any:
    """Of the first column that is there. Another is never taken in the place of an empty one."""
    if (name := next((name for name in names if name in cells), None)) is None:
        named = ", ".join(name for name in names if not name.isdecimal())
        raise InputError(f"{where} has none of the columns {named}; rename one.")
    if cells[name] is None or not str(cells[name]).strip():
        raise InputError(f"{where} has nothing under {name}; fill it in, or remove the record.")
    return cells[name]


def _passages(value: Any, where: str) -> list[str]:
    if isinstance(value, str) and re.match(r"\[\s*[]{'\"]", value):
        value = printed_list(value)
    return list(filter(None, (_text(one, where) for one in (value if isinstance(value, list) else [value]))))


def _text(value: Any, where: str) -> str:
    if isinstance(value, list) or (isinstance(value, dict) and "text" not in value):
        raise InputError(f"{where} has no text where one belongs; give a string, or the column text.")
    parts = (value.get("title"), value["text"]) if isinstance(value, dict) else (value,)
    return " ".join(str(part).strip() for part in parts if part is not None).strip().replace("\r\n", "\n")


def _id(value: object) -> str:
    return str(value).strip()


def _grade(value: Any, where: str) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(grade := float(value)):
            return max(0.0, grade)
    raise InputError(f"{where} has the score {value!r}; give a number, with a point for decimals.")


def _sample(texts: Iterable[str], most: int | None) -> list[str]:
    if most is None:
        return sorted(texts)
    return sorted(heapq.nsmallest(most, texts, lambda text: (zlib.crc32(text.encode(errors="replace")), text)))
