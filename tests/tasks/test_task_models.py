"""Sentence encoders, rerankers, classifiers, question answerers and encoder-decoders, from `run` to `export`."""

import json

import families
import numpy as np
import pytest
import running
import task_models
import tiny
import torch
from running import invoke, invoke_json
from transformers import AutoModelForNextSentencePrediction, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import transplant
from tokengraft.pipeline.corpus.folder import read_test
from tokengraft.pipeline.data.token_files import spread_sentences
from tokengraft.pipeline.evaluate.agreement import Labelled, agreement
from tokengraft.pipeline.hub.model_config import KINDS, KindEntry
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, task_adapter
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.task import is_clearly_lower
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.store.artifacts import Store

KNOWN = [*tiny.documents(tiny.ENGLISH, 20), *families.babble("abcdefghiklmnoprstuvy", documents=10)]
CORPUS = [text.replace(" ", ". A", 1) for text in families.babble("aeinorst", words=60, documents=24, seed=1)]
MODES = ("replace", "extend", "prune", "adopt")
# The quick suite has every mode, and the slow one has every kind in each.
QUICK = {("reranker", "adopt"), ("tagger", "extend"), ("spans", "replace"), ("t5", "prune")}


def workflow_for(source, mode, folder, **more):
    size = len(load_vocabulary(source))
    sizes = {"replace": 330, "extend": size + 30, "prune": size - 20}
    tokenizer = (
        {"vocab_size": sizes[mode]}
        if mode in sizes
        else {"from": str(tiny.save(folder / "other", tiny.byte_level(CORPUS)))}
    )
    return {
        "model": str(source),
        "corpus": {"train": str(running.write_jsonl(folder / "corpus.jsonl", [*CORPUS, *KNOWN[:2]]))},
        "tokenizer": {"mode": mode} | tokenizer,
        "train": {"tokens": 512},
        "eval": {"passages": 1},
        "device": "cpu",
    } | more


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return families.Stage(tmp_path_factory)


def task_in(folder):
    return task_adapter(load_model(folder, Runtime.choose("cpu", "fp32")), load_vocabulary(folder), folder)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) in QUICK else pytest.mark.slow)
        for name in task_models.MODELS
        for mode in MODES
    ],
)
def test_each_kind_runs_in_each_mode_and_its_export_loads_with_the_sources_class(name, mode, tmp_path, monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.model.adapters.seq2seq._LONGEST_REPLY", 8)
    source, outputs = task_models.save(tmp_path / "source", name, KNOWN), tmp_path / "outputs"
    result = tasks.run(workflow_for(source, mode, tmp_path), name="run", outputs=outputs)
    metrics, page = result["metrics"], (outputs / "runs/run/report.html").read_text()
    assert "of the parameters" in page and ("erplexity" in page) == (metrics["kind"] == "seq2seq")
    assert (metrics["trained"]["bits_per_byte"] is not None) == (metrics["kind"] == "seq2seq")

    invoke_json("export", "run", out := tmp_path / "export", "--outputs", outputs)
    asked = [Input(*one) for one in Record(Store(outputs), "run").read("score:source", "scores.json")["inputs"]]
    answers = (task_in(folder).answer_all(asked, "") for folder in (out, source))
    assert metrics["trained"]["agreement"] == agreement(metrics["kind"], *answers)
    model, loading = task_models.auto_class(name).from_pretrained(out, output_loading_info=True)
    original, tokenizer = task_models.auto_class(name).from_pretrained(source), AutoTokenizer.from_pretrained(out)
    assert (
        not any(loading.values())
        and type(model) is type(original)
        and model.config.id2label == original.config.id2label
    )
    assert len(model.get_input_embeddings().weight) == len(tokenizer)
    assert metrics["trained"]["parameters"] == model.num_parameters()
    if metrics["kind"] == "seq2seq":
        old = AutoTokenizer.from_pretrained(source)
        start = [
            t.convert_ids_to_tokens(m.generation_config.decoder_start_token_id)
            for t, m in ((tokenizer, model), (old, original))
        ]
        assert start[0] == start[1] or mode == "adopt"
        assert len(tokenizer.tokenize("<extra_id_1>")) == 1
        assert model.generate(**tokenizer(["a tree"], return_tensors="pt"), max_new_tokens=3).max() < len(tokenizer)


@pytest.mark.parametrize("name", task_models.MODELS)
def test_in_memory_a_model_answers_as_before_on_text_that_is_cut_as_before(name, stage, tmp_path):
    tokenizer, model = task_models.build(name, KNOWN)
    stage(
        tiny.save(tmp_path, tokenizer, model),
        families.CorpusSample(KNOWN[:20], KNOWN[:2]),
        mode="prune",
        vocab_size=len(tokenizer) - 10,
    )
    target = AutoTokenizer.from_pretrained(stage.out)
    assert target.tokenize(KNOWN[0]) == tokenizer.tokenize(KNOWN[0]) and target.get_vocab() != tokenizer.get_vocab()
    before, after = (
        task_adapter(model, as_vocabulary(tokenizer)),
        task_adapter(transplant(model, tokenizer, target, "retok"), as_vocabulary(target)),
    )
    inputs = before.inputs(KNOWN[0].split(". ")[:4])
    inputs = [one._replace(reply=one.text) for one in inputs]
    with torch.no_grad():
        output, wanted = after.read(inputs), before.read(inputs)
    divergence, distance = after.distance(output.values, wanted.values, wanted.is_read), output.state_distance(wanted)
    # A decoder's softmax has lost the pruned tokens.
    assert distance < 1e-6 and divergence < (1 if model.config.is_encoder_decoder else 1e-6)


@pytest.mark.parametrize(
    "name", ["classifier", *(pytest.param(n, marks=pytest.mark.slow) for n in ("reranker", "tagger", "spans"))]
)
def test_training_brings_each_kinds_outputs_on_test_text_nearer_to_the_sources(name, tmp_path):
    tokenizer, model = task_models.build(name, KNOWN)
    if name == "reranker":  # or its one score would hardly depend on the text
        model.classifier.weight.data *= 300
    source, run = tiny.save(tmp_path / "source", tokenizer, model), tmp_path / "outputs/runs/run"
    content = workflow_for(
        source, "extend", tmp_path, train={"tokens": 32768 if name == "reranker" else 8192}, init={"method": "mean"}
    )
    tasks.run(content, name="run", outputs=tmp_path / "outputs", until="train")
    teacher, *students = map(task_in, (source, run / "init", run / "train"))
    with torch.no_grad():
        inputs = teacher.prepared(teacher.inputs(spread_sentences(read_test(run / "corpus"), 32)))
        wanted = teacher.read(inputs)
        before, after = (one.distance(one.read(inputs).values, wanted.values, wanted.is_read) for one in students)
    assert after < 0.7 * before


def test_training_raises_a_sentence_encoders_agreement_and_its_rank(tmp_path):
    source = task_models.save(tmp_path / "source", "embedding", KNOWN)
    content = workflow_for(source, "extend", tmp_path, train={"tokens": 8192})
    result = tasks.run(content, name="run", outputs=tmp_path / "outputs", settings={"init.method": "mean"})
    before, after = (1 - result["metrics"][model]["agreement"]["cosine"] for model in ("init", "trained"))
    assert after < 0.7 * before
    old, new = (
        running.weights(folder)["embeddings.word_embeddings.weight"]
        for folder in (source, tmp_path / "outputs/runs/run/model")
    )
    assert new[: len(old)].equal(old)
    tasks.run(content, name="plain", outputs=tmp_path / "outputs", settings={"init.method": "mean", "train.tokens": 0})
    compared = invoke_json("compare", "plain", "run", "--report", "--outputs", tmp_path / "outputs")
    assert [(run["name"], run["rank"]) for run in compared["runs"]] == [("run", 1), ("plain", 2)]
    assert "cosine to the source" in invoke("status", "run", "--outputs", tmp_path / "outputs").stdout


def test_check_sees_the_words_that_the_corpus_and_its_test_text_both_lack(tmp_path):
    words = sorted({word for text in KNOWN[:20] for word in text.replace(".", "").split()})
    source, outputs = task_models.save(tmp_path / "source", "embedding", KNOWN), tmp_path / "outputs"
    narrow = [" ".join(np.random.default_rng(i).choice(words[:3], 12)) for i in range(200)]
    content = workflow_for(source, "prune", tmp_path, train={"tokens": 0}, eval={"passages": 8})
    content["corpus"]["train"] = str(running.write_jsonl(tmp_path / "narrow.jsonl", narrow))
    content["tokenizer"]["vocab_size"] = 70
    result = tasks.run(content, name="run", outputs=outputs)["metrics"]["trained"]
    assert result["agreement"]["cosine"] == 1 > result["beyond"]["agreement"]["cosine"]
    assert "beyond." in invoke("check", "run", "--max-loss", "0", "--min-saved", "-1", "--outputs", outputs).stdout


def test_a_gain_that_the_choice_of_inputs_explains_is_no_gain():
    before = np.array([1.0, 5, 2, 9, 4])
    assert is_clearly_lower(before - [0.1, 0.2, 0.1, 0, 0.1], before)
    assert not is_clearly_lower(before - [-0.1, 2, -0.1, -0.1, -0.1], before) and not is_clearly_lower(before, before)


@pytest.mark.slow
def test_a_pruned_decoder_whose_loss_falls_but_whose_replies_are_no_better_stays_as_it_was(tmp_path):
    source, run = task_models.save(tmp_path / "source", "t5", KNOWN), tmp_path / "outputs/runs/run"
    content = workflow_for(source, "prune", tmp_path)
    tasks.run(content, name="run", outputs=tmp_path / "outputs", until="train")
    first, *_, last = json.loads((run / "train/losses.json").read_text())["validation"]
    assert last["divergence"] < first["divergence"]
    assert all(
        tensor.equal(running.weights(run / "init")[key]) for key, tensor in running.weights(run / "train").items()
    )


@pytest.mark.parametrize(
    ("pooling", "includes_prompt"),
    [("mean", False), ("cls", True), ("max", True), ("weightedmean", True), ("lasttoken", True)],
)
def test_vectors_are_those_of_sentence_transformers(pooling, includes_prompt, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = task_models.save_sentence_encoder(tmp_path / "source", KNOWN, pooling, include_prompt=includes_prompt)
    texts, task = ["a dog sees the city", KNOWN[0]], task_in(folder)
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name="query")
    ours = task.answer_all([Input("my sister: " + text) for text in texts], "")
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_sentence_transformer_comes_back_whole_from_an_export_and_in_memory(tmp_path):
    from sentence_transformers import SentenceTransformer

    source, outputs = task_models.save_sentence_encoder(tmp_path / "source", KNOWN), tmp_path / "outputs"
    dense = next(source.glob("*_Dense"))
    torch.save(running.weights(dense), dense / "pytorch_model.bin")
    (dense / "model.safetensors").unlink()
    tasks.run(workflow_for(source, "prune", tmp_path, train={"tokens": 0}), name="run", outputs=outputs)
    invoke_json("export", "run", out := tmp_path / "export", "--outputs", outputs)
    before, after = (SentenceTransformer(str(folder), device="cpu") for folder in (source, out))
    moved = transplant(before, before.tokenizer, after.tokenizer, "retok")
    assert not list(out.rglob("*.bin")) and "SentenceTransformer(folder)" in (out / "README.md").read_text()
    for model in (after, moved):
        assert (model.max_seq_length, model.prompts, len(model.tokenizer)) == (
            48,
            before.prompts,
            len(before.tokenizer) - 20,
        )
        np.testing.assert_allclose(*(one.encode(CORPUS[:2], prompt_name="query") for one in (model, before)), atol=1e-5)


def test_a_words_label_and_an_answers_span_follow_the_words_under_any_cut():
    tokenizer, model = task_models.build("tagger", KNOWN)
    words = ["the", "teacher", "treehouses", ",", "paints"]
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    labels = model(**encoded).logits[0].argmax(1).tolist()
    expected = [model.config.id2label[labels[encoded.word_ids().index(i)]] for i in range(len(words))]
    assert len(labels) > len(words) + 2
    assert task_adapter(model, as_vocabulary(tokenizer)).answer_all([Input("the teacher treehouses, paints")], "") == [
        expected
    ]

    tokenizer, model = task_models.build("spans", KNOWN)
    passage = "the zookeepers paint a green tree"
    (answer,) = task_adapter(model, as_vocabulary(tokenizer)).answer_all([Input("who sees?", passage)], "")
    assert answer and f" {answer} " in f" {passage} "


@pytest.mark.parametrize(
    ("kind", "result", "source", "expected"),
    [
        ("embedding", [[1, 0], [0, 2]], [[1, 0], [1, 0]], {"cosine": 0.5, "same_neighbours": 1}),
        ("reranker", [4, 3, 2, 1], [3, 4, 2, 1], {"same_order": 0.8333, "same_best": 0}),
        (
            "tagger",
            [["O", "X", "O", "O"]],
            [["O", "O", "O", None]],
            {"same_word_labels": 0.6667, "same_rarer_labels": 0},
        ),
        ("spans", ["ab", "cd"], ["ab", "ce"], {"same_spans": 0.5, "text_overlap": 0.75}),
    ],
)
def test_agreement_worked_out_on_paper(kind, result, source, expected):
    assert {key: value for key, value in agreement(kind, result, source).items() if "interval" not in key} == expected


def test_a_labelled_file_in_the_corpus_folder_is_not_trained_on(saved, tmp_path):
    source = task_models.save(tmp_path / "source", "classifier", KNOWN)
    labelled = saved("data/labels.jsonl", "".join(json.dumps({"text": text, "label": 0}) + "\n" for text in KNOWN[:9]))
    running.write_jsonl(tmp_path / "data/corpus.jsonl", CORPUS)
    settings = {"corpus.train": str(tmp_path / "data"), "eval.labelled": str(labelled)}
    tasks.run(
        workflow_for(source, "prune", tmp_path), settings=settings, name="a", outputs=tmp_path / "o", until="corpus"
    )
    assert set(read_test(tmp_path / "o/runs/a/corpus", "train")) < set(CORPUS)


def test_a_labelled_file_gives_the_true_score_however_it_is_saved(saved):
    tokenizer, model = task_models.build("classifier", KNOWN)
    task, texts = task_adapter(model, as_vocabulary(tokenizer)), ["the cat", "a dog, sees", "river", "my sister"]
    labels = task.answer_all(list(map(Input, texts)), "")
    labels[0] = next(name for name in model.config.id2label.values() if name != labels[0])
    numbers = {name: i for i, name in model.config.id2label.items()}
    rows = list(zip(texts, labels, strict=True))
    files = {
        "a.jsonl": "".join(json.dumps({"sentence": text, "label": numbers[label]}) + "\n" for text, label in rows),
        "b.csv": "\ufeffText;Label\r\n" + "".join(f"{text};{label.lower()}\r\n;\r\n" for text, label in rows),
    }
    for name, content in files.items():
        labelled = Labelled.read(saved(name, content), "classifier", model.config.id2label, "utf-8")
        assert labelled.score(task)["accuracy"] == 0.75
    for content, cause in (
        ('{"text": "a", "label": 7}', "has the label '7'"),
        ('{"text": "a"}', "none of the columns label"),
    ):
        with pytest.raises(InputError, match=cause):
            Labelled.read(saved("bad.jsonl", content + "\n"), "classifier", model.config.id2label, "utf-8")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config.json": {"architectures": ["BertForMultipleChoice"]}}, "is a BertForMultipleChoice"),
        (
            {"modules.json": [{"type": "sentence_transformers.SpladePooling", "path": "1_S"}]},
            "has a SpladePooling module",
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_any_work(change, cause, tmp_path):
    source = task_models.save(tmp_path / "source", "reranker", KNOWN)
    content = workflow_for(source, "prune", tmp_path)
    for name, value in change.items():
        kept = json.loads((source / name).read_text()) | value if isinstance(value, dict) else value
        (source / name).write_text(json.dumps(kept))
    with pytest.raises(InputError, match=cause):
        tasks.run(content, outputs=tmp_path / "outputs")
    assert not (tmp_path / "outputs/store").exists()


def test_a_new_kind_of_model_is_an_adapter_and_an_entry(tmp_path, monkeypatch):
    class NextSentence(TaskAdapter):
        def inputs(self, sentences):
            return [Input(sentences[i - 1], sentence) for i, sentence in enumerate(sentences)]

        def distance(self, student, teacher, is_read):
            return (student - teacher).square().sum()

        def answers(self, inputs):
            return self.read(inputs).values.argmax(1).tolist()

    tokenizer, tagger = task_models.build("tagger", KNOWN)
    source = tiny.save(tmp_path / "source", tokenizer, AutoModelForNextSentencePrediction.from_config(tagger.config))
    workflow = workflow_for(source, "extend", tmp_path)
    with pytest.raises(InputError, match="is a BertForNextSentencePrediction"):
        tasks.run(workflow, outputs=tmp_path / "o")
    monkeypatch.setattr("tokengraft.pipeline.model.adapters.task.NextSentence", NextSentence, raising=False)
    entry = KindEntry(
        "task:NextSentence",
        lambda classes, _: "NextSentence" in classes,
        AutoModelForNextSentencePrediction.__name__,
        "",
    )
    monkeypatch.setitem(KINDS, "next sentence", entry)
    result = tasks.run(workflow, name="run", outputs=tmp_path / "o")
    assert result["metrics"]["kind"] == "next sentence" and "same_labels" in result["metrics"]["trained"]["agreement"]
    invoke_json("export", "run", tmp_path / "export", "--outputs", tmp_path / "o")
    assert AutoModelForNextSentencePrediction.from_pretrained(tmp_path / "export").config.vocab_size > len(tokenizer)
