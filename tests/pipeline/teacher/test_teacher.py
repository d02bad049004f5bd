"""What the source makes of a text: its start, and its own tokens for the same bytes."""

import copy
import logging

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokengraft import tasks
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.teacher.surprisal import choose_start, measure_surprisal
from tokengraft.pipeline.vocab.files import as_vocabulary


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


def test_a_sampled_softmax_gives_nearly_the_true_surprisal(source_model, source_tokenizer, english, monkeypatch):
    def bits():
        found = measure_surprisal(source_model, as_vocabulary(source_tokenizer), CorpusSample(train=english), 2048)
        return np.concatenate([passage.bits for passage in found.choosing])

    exact = bits()
    monkeypatch.setattr("tokengraft.pipeline.teacher.surprisal._SOFTMAX_TOKENS", 80)
    sampled = bits()
    # With so few drawn, it moves by a hundredth with how a CPU rounded the model's training.
    assert not np.allclose(sampled, exact) and np.corrcoef(sampled, exact)[0, 1] > 0.95
    assert sampled.mean() == pytest.approx(exact.mean(), rel=0.05)


def test_onednn_gives_the_same_products_and_gradients(monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.model.loading.prefers_onednn", torch.backends.mkldnn.is_available)
    parts = [torch.randn(*shape, requires_grad=True) for shape in ((2, 40, 300), (260, 300), (260,))]
    ours, theirs = linear(*parts), torch.nn.functional.linear(*parts)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(result.square().mean(), parts) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
