"""Queries and passages in `eval.labelled`, and the inputs that moved most."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import running
import task_models
import tiny
from sklearn.metrics import ndcg_score

from tokengraft import tasks
from tokengraft.pipeline.corpus.folder import read_test
from tokengraft.pipeline.evaluate.agreement import moved_most
from tokengraft.pipeline.evaluate.judgments import Judgments, holds_judgments, printed_list
from tokengraft.pipeline.evaluate.retrieval import Retrieval, measure
from tokengraft.pipeline.model.adapters.task import task_adapter
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

KNOWN = tiny.documents(tiny.ENGLISH, 30)
PASSAGES = [text[:70].strip() for text in KNOWN]
GRADES = {"Wer?": {"Köln, am Rhein": 1, "[1] Bonn": 1}, "Wo?": {"Ulm": 1}}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save_beir(saved, qrels="query-id\tcorpus-id\tscore\n1\t007\t1\n1\tb\t1\n2\t7\t1\n", name="qrels/test.tsv"):
    texts = {"007": ("Köln,", "am Rhein"), "b": ("", "[1] Bonn"), 7: (None, "Ulm"), "d": ("", "Kiel")}
    saved("beir/corpus.jsonl", lines(*({"_id": i, "title": title, "text": text} for i, (title, text) in texts.items())))
    saved(f"beir/{name}", qrels)
    queries = ({"_id": str(i), "text": text} for i, text in enumerate(["Wer?", "Wo?", "Wann?"], 1))
    return saved("beir/queries.jsonl", lines(*queries)).parent


def read(path, most_queries=None, most_passages=None):
    assert holds_judgments(path, "utf-8")
    return Judgments.read(path, "utf-8", most_queries, most_passages)


def test_pairs_are_read_however_they_are_kept(saved, tmp_path):
    rows = [(query, passage) for query, own in GRADES.items() for passage in own]
    listed = [{"query": query, "pos": list(own)} for query, own in GRADES.items()]
    files = {
        "a.jsonl": lines(*({"query": query, "positive": passage, "score": 0.3} for query, passage in rows)),
        "b.jsonl": lines(*listed),
        "c.json": json.dumps([{"question": q, "positive_ctxs": [{"title": "", "text": p}]} for q, p in rows]),
        "d.csv": "\ufeffMy pairs\r\n\r\nAnchor;Positive\r\n" + "".join(f"{q};{p}\r\n" for q, p in rows) + ";\r\n",
        "e.tsv": "query\tpositives\n" + "".join(f"{query}\t{list(own)}\n" for query, own in GRADES.items()),
        "f.jsonl": lines(*({"question": query, "context": passage, "answer": "x"} for query, passage in rows)),
    }
    pq.write_table(pa.Table.from_pylist(listed), tmp_path / "g.parquet")
    for path in (*(saved(*file) for file in files.items()), tmp_path / "g.parquet"):
        assert read(path) == Judgments(GRADES, ["Köln, am Rhein", "Ulm", "[1] Bonn"]), path.name
    triplets = saved("h.jsonl", 2 * lines({"query": "a", "positive": "b", "negative_1": "c", "neg": ["b", "d"]}))
    assert read(triplets).grades == {"a": {"b": 1, "c": 0, "d": 0}}
    for column in ("score", "relevant"):
        assert not holds_judgments(saved("i.csv", f"query,passage,{column}\na,b,0\n"), "utf-8")


@pytest.mark.parametrize("items", [["a", "it's", "' '", '" "', "1 2 😀" * 30], [3, 0, 12], [{"text": "a"}] * 2, []])
def test_a_list_in_a_cell_is_read_however_it_was_printed(items):
    assert [printed_list(form) for form in (json.dumps(items), str(items), str(np.array(items)))] == [items] * 3


@pytest.mark.parametrize(
    "qrels",
    [
        (),
        ("1\t007\t1\n1\tb\t1\n2\t7\t1\n2\tgone\t1\n", "qrels.tsv"),
        ("1\t0\t007\t1\n1\t0\tb\t1\n2\t0\t7\t1\n", "qrels/dev.tsv"),
    ],
)
def test_a_beir_folder_is_read_with_its_titles_and_its_unjudged_passages(saved, qrels):
    saved("beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n3\td\t1\n") if "qrels.tsv" not in qrels else None
    assert read(save_beir(saved, *qrels)) == Judgments(GRADES, ["Kiel", "Köln, am Rhein", "Ulm", "[1] Bonn"])


def test_a_large_set_is_sampled_whatever_its_order_and_keeps_each_querys_passages(saved):
    pairs = [{"query": f"q{i}", "positive": f"p{i}"} for i in range(200)]
    sample, backwards = (read(saved("a.jsonl", lines(*own)), 10, 50) for own in (pairs, pairs[::-1]))
    assert sample == backwards and (len(sample.grades), len(sample.passages)) == (10, 50)
    assert {f"p{query[1:]}" for query in sample.grades} < set(sample.passages)


def test_what_cannot_be_scored_is_refused_with_its_cause(saved, tmp_path):
    for content, cause in (
        (lines({"query": "a", "positive": "b"}, {"query": "c", "positive": ""}), "record 2 has nothing under positive"),
        (lines({"query": "a", "body": "b"}), "none of the columns positive"),
        (lines({"query": "a", "positive": "b"}), "one passage"),
        (lines({"query": "a", "positive": [{"id": 1}]}), "has no text"),
    ):
        with pytest.raises(InputError, match=cause):
            read(saved("bad.jsonl", 2 * content))
    for row, cause in (
        ("9\tb\t1", "the query '9', which queries.jsonl lacks"),
        ("1\tz\t1", "none of the ids in test.tsv"),
        ("1\tb\tyes", "has the score 'yes'"),
        ("1\tb\t0", "no query has a passage"),
    ):
        with pytest.raises(InputError, match=cause):
            read(save_beir(saved, f"query-id\tcorpus-id\tscore\n{row}\n"))
    with pytest.raises(InputError, match="has no corpus"):
        read(tmp_path)


def test_ndcg_is_scikit_learns_and_a_tie_counts_against_the_model():
    draw = np.random.default_rng(0)
    scores, grades = draw.normal(size=40), draw.integers(3, size=40).astype(float)
    assert measure(scores, grades)[0] == pytest.approx(ndcg_score([grades], [scores], k=10))
    assert measure(-np.arange(12.0), np.isin(np.arange(12), [0, 9, 10, 11]) * 1.0)[1:] == (0.25, 0.5)
    assert measure(np.zeros(12), np.eye(12)[0]) == (0, 0, 0)


def test_a_search_uses_the_models_prompts_and_its_similarity():
    vectors = {"Q a": [1, 0], "D near": [1, 0.1], "D long": [5, 5]}
    retrieval = Retrieval("embedding", Judgments({"a": {"near": 1}}, ["long", "near"]))
    for similarity, recall in (("cosine", 1), ("dot", 0), ("euclidean", 1)):
        settings = {"prompts": {"query": "Q ", "document": "", "passage": "D "}, "similarity_fn_name": similarity}
        found = retrieval.search(lambda texts: np.array([vectors[text] for text in texts]), settings)
        assert found["recall_at_1"] == recall


def test_a_reranker_orders_the_graded_passages_and_those_that_share_the_querys_words(monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.evaluate.retrieval._RERANKED", 2)
    tokenizer, model = task_models.build("reranker", KNOWN)
    task, passages = task_adapter(model, as_vocabulary(tokenizer)), ["the dog", "a city", "the cat", "A river", "sees"]
    asked, answer_all = [], task.answer_all
    task.answer_all = lambda inputs, activity: asked.extend(inputs) or answer_all(inputs, activity)
    found = Retrieval("reranker", Judgments({"the river": {"sees": 1, "a city": 0}}, passages)).score(task)
    assert [one.pair for one in asked] == ["sees", "a city", "A river"]
    rank = 1 + sum(score > answer_all(asked, "")[0] for score in answer_all(asked, ""))
    assert found["ndcg_at_10"] == pytest.approx(1 / np.log2(1 + rank), abs=1e-4)


def test_the_inputs_that_moved_are_listed_furthest_first():
    source = {"inputs": [["a"], ["b"], ["c"]], "answers": [[1, 0], [1, 0], [1, 0]]}
    moved = moved_most("embedding", source, {"answers": [[4, 3], [2, 0], [0, 1]]}, 6)
    assert moved == [{"input": ["c"], "cosine": 0}, {"input": ["a"], "cosine": 0.8}]
    moved = moved_most("reranker", source | {"answers": [1, 2, 3]}, {"answers": [2, -1, 3]}, 1)
    assert moved == [{"input": ["b"], "source": 2, "trained": -1}]


def test_a_run_gives_recall_beside_the_sources_and_shows_how_what_moved_is_cut(saved, tmp_path):
    source = task_models.save(tmp_path / "source", "embedding", KNOWN)
    # Half of the queries are their passage, which any encoder finds.
    queries = [text if i % 2 else "a tree " * (i + 1) for i, text in enumerate(PASSAGES[:8])]
    saved("data/beir/corpus.jsonl", lines(*({"_id": i, "text": text} for i, text in enumerate(PASSAGES))))
    saved("data/beir/queries.jsonl", lines(*({"_id": i, "text": text} for i, text in enumerate(queries))))
    saved("data/beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\n" + "".join(f"{i}\t{i}\t1\n" for i in range(8)))
    running.write_jsonl(tmp_path / "data/text.jsonl", KNOWN)
    test = running.write_jsonl(
        tmp_path / "test.jsonl", [f"<b>{text}" for text in tiny.documents(tiny.ENGLISH, 34)[30:]]
    )
    workflow = {
        "model": str(source),
        "corpus": {"train": str(tmp_path / "data/**/*.jsonl"), "test": str(test)},
        "tokenizer": {"mode": "prune", "vocab_size": len(load_vocabulary(source)) - 15},
        "train": {"tokens": 0},
        "eval": {"passages": 1, "labelled": str(tmp_path / "data/beir")},
        "device": "cpu",
    }
    metrics = tasks.run(workflow, name="run", outputs=tmp_path / "o")["metrics"]
    for name in ("source", "trained"):
        found = metrics[name]["labelled"]
        assert 0.5 <= found["recall_at_1"] <= found["ndcg_at_10"] <= found["recall_at_10"] and found["ndcg_at_10"] < 1
        assert (found["queries"], found["passages"]) == (8, len(set(PASSAGES)))
    assert not set(queries) & set(read_test(tmp_path / "o/runs/run/corpus", "train"))
    page = (tmp_path / "o/runs/run/report.html").read_text()
    section = page.partition("The inputs that moved most")[2].partition("</section>")[0]
    old, new = map(int, re.findall(r"<b>(\d+) tokens</b>", section)[:2])
    assert old < new and f"{metrics['moved_inputs'][0]['cosine']:.4f}" in section and "<h3>nDCG@10 on your" in page
