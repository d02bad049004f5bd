"""What the source makes of a text: its start, its reading, and the soft targets drawn from that."""

import copy
import json
import logging

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import tiny_workflow, write_jsonl
from transformers import AutoModelForCausalLM

from tokengraft import tasks
from tokengraft.pipeline.model.blocks import early_depth, early_states
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.teacher.surprisal import choose_start, read_alone
from tokengraft.pipeline.train.soft_targets import SoftTargets, mixture_weight
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary


@pytest.fixture(scope="module")
def collapsing(source_tokenizer, english):
    """Like Granite 4, it has a BOS after which it cannot read."""
    model = tiny.pretrained(source_tokenizer, ["\n" + text.replace(". ", ".\n") for text in english], "gpt_neox")
    model.get_input_embeddings().weight.data[source_tokenizer.bos_token_id] = torch.nan
    return model


def test_a_bos_that_the_model_reads_well_is_the_start(source_model, source_tokenizer, english):
    chosen = choose_start(source_model, as_vocabulary(source_tokenizer), english)
    assert chosen["text"] is None and len(chosen["bits_per_byte"]) == 2


def test_a_bos_that_the_model_cannot_read_gives_way_to_a_line_end(collapsing, source_tokenizer, english):
    assert choose_start(collapsing, as_vocabulary(source_tokenizer), english)["text"] == "\n"


def test_a_start_that_the_tokenizer_adds_is_not_questioned(source_model, source_tokenizer, english):
    adding = copy.deepcopy(source_tokenizer)
    adding.add_bos_token = True
    chosen = choose_start(source_model, as_vocabulary(adding), english)
    assert chosen["chosen_by"] == "tokenizer" and list(chosen["bits_per_byte"]) == [chosen["token"]]


def test_a_source_that_scores_like_guessing_is_warned_of(source_model, source_tokenizer, english, caplog):
    with caplog.at_level(logging.WARNING):
        choose_start(source_model, as_vocabulary(source_tokenizer), english)
        assert not caplog.text
        choose_start(tiny.model(source_tokenizer), as_vocabulary(source_tokenizer), english)
    assert "guessing" in caplog.text


def test_a_run_reads_every_model_after_the_measured_start(workflow, tmp_path, collapsing, source_tokenizer):
    spoiled = copy.deepcopy(collapsing)
    spoiled.get_input_embeddings().weight.data[source_tokenizer.bos_token_id] = 0
    spoiled.config.layer_norm_eps = 0.0  # so the zero row is divided by zero
    workflow["model"] = str(tiny.save(tmp_path / "model", source_tokenizer, spoiled))
    settings = {"init.method": "retok", "train.tokens": 0, "corpus.retain": workflow["corpus"]["train"]}
    metrics = tasks.run(workflow, settings=settings, outputs=tmp_path / "o")["metrics"]
    assert {metrics[name]["start"] for name in ("source", "init", "trained")} == {"\n"}


@given(st.text("кіт бачить the cat 12 歯.\n", min_size=1), st.integers(0, 3))
def test_boundaries_are_paired_only_on_the_same_byte(source_tokenizer, target_tokenizer, text, cut):
    source, target = as_vocabulary(source_tokenizer), as_vocabulary(target_tokenizer)
    ids = target.stream([text, "кіт sees " + text])[cut:]
    spelled = Retokenizer(source, target)(ids)
    assert spelled.ends[-1] == len(spelled.ids)
    for place in np.flatnonzero(spelled.ends >= 0):
        ours, theirs = ids[: place + 1], spelled.ids[: spelled.ends[place]]
        assert b"".join(target.tokens[i] for i in ours) == b"".join(source.tokens[i] for i in theirs)


@pytest.mark.parametrize("opening", [" a", "a", ",", "a "])
def test_a_source_that_puts_a_space_in_front_still_reads_its_own_words(opening):
    source = as_vocabulary(tiny.sentencepiece())
    target = as_vocabulary(tiny.byte_level(["a"], 257))
    read = Retokenizer(source, target)(target.encode([f"{opening} the the"])[0]).ids
    assert [source.tokens[i] for i in read[-2:]] == [b" the", b" the"]


def test_tokens_read_alone_give_their_last_pieces_states(source_model):
    states = read_alone(source_model, 0, np.array([5, 6, 7, 8, 9]), np.array([2, 0, 3]))
    for place, ids in ((0, [0, 5, 6]), (2, [0, 7, 8, 9])):
        expected = source_model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, -1]
        torch.testing.assert_close(states[-1, place], expected)
    assert not states[:, 1].any()


@pytest.fixture(scope="module")
def read(tmp_path_factory, source_folder, ukrainian):
    folder = tmp_path_factory.mktemp("read")
    content = tiny_workflow(source_folder, write_jsonl(folder / "uk.jsonl", ukrainian))
    tasks.run(content | {"tokenizer": {"mode": "extend", "vocab_size": 380}}, name="r", outputs=folder, until="train")
    return TeacherCache.open(next(folder.glob("store/reading-*"))), folder / "runs/r"


def test_a_reading_holds_what_the_source_computes(read, source_folder):
    (reading, run), model = read, AutoModelForCausalLM.from_pretrained(source_folder)
    source, target = load_vocabulary(source_folder), load_vocabulary(run / "tokenizer")
    spelled = Retokenizer(source, target)(reading.windows[0])
    ids, places = torch.tensor([[source.start, *spelled.ids]]), np.append(0, spelled.ends[:-1])
    logits = model(ids).logits[0, places].detach()
    assert reading.following[0].tolist() == spelled.ids[places].tolist()
    low = early_states(model, ids, [early_depth(model)])[0][0, places]
    torch.testing.assert_close(reading.low_states(np.array([0]))[0].float(), low, rtol=0.01, atol=0.01)
    torch.testing.assert_close(
        torch.tensor(reading.final[0]).float() @ model.lm_head.weight.T, logits, rtol=0, atol=0.05
    )
    drawn = np.stack([np.bincount(draws, minlength=len(source)) / len(draws) for draws in reading.draws[0]])
    assert np.abs(drawn - logits.softmax(-1).numpy()).max() <= 1 / reading.draws.shape[2] + 1e-4
    pieces = np.concatenate([source.split(token) for token in target.tokens[len(source) :]])
    kept = np.setdiff1d(np.arange(len(source)), pieces)
    assert reading.total[0] == pytest.approx(logits[:, kept].logsumexp(1).numpy(), abs=1e-3)


def test_a_new_token_counts_towards_its_first_piece(read, source_folder):
    (reading, run), source = read, load_vocabulary(source_folder)
    target = load_vocabulary(run / "tokenizer")
    certain = torch.eye(len(target))[len(source) :].log()
    firsts = np.array([source.split(token)[:1] for token in target.tokens[len(source) :]])
    assert SoftTargets.of(reading).chances(certain, firsts).min() > 0.9


def test_a_source_of_no_weight_leaves_the_ordinary_loss(read):
    reading, places = read[0], np.arange(read[0].windows.shape[1])
    logs = torch.randn(len(places), reading.matrix.shape[0]).log_softmax(-1)
    nats = -logs[places, reading.windows[0].copy()]

    def loss(weight, window=0):
        term = SoftTargets.of(reading).weighing(weight).term(np.full(len(places), window), places)
        return float(term(slice(None), logs, nats.sum()))

    assert loss(0) == loss(1, window=10**6) == pytest.approx(float(nats.sum()))
    assert loss(1) != pytest.approx(loss(0))


def test_the_source_is_weighed_by_what_it_knows(workflow, tmp_path, english, source_tokenizer):
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    ignorant = str(tiny.save(tmp_path / "ignorant", source_tokenizer, tiny.model(source_tokenizer)))

    def weight(model):
        settings = {"model": model, "tokenizer.vocab_size": 290, "train.read_tokens": 3072}
        tasks.run(workflow, settings=settings, name="r", outputs=tmp_path, until="train")
        return json.loads((tmp_path / "runs/r/train/report.json").read_text())["source_weight"]

    assert weight(ignorant) < 0.1 < 0.4 < weight(workflow["model"])


def test_a_mixtures_weight_is_recovered():
    rng = np.random.default_rng(0)
    first, second = rng.dirichlet(np.full(50, 0.2), 2)
    drawn = rng.choice(50, 20000, p=0.3 * first + 0.7 * second)
    assert mixture_weight(first[drawn], second[drawn]) == pytest.approx(0.3, abs=0.02)


def test_onednn_gives_the_same_products_and_gradients(monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.model.loading.prefers_onednn", torch.backends.mkldnn.is_available)
    parts = [torch.randn(*shape, requires_grad=True) for shape in ((2, 40, 300), (260, 300), (260,))]
    ours, theirs = linear(*parts), torch.nn.functional.linear(*parts)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(result.square().mean(), parts) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
