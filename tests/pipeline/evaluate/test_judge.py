"""The checks of what a model writes raise no false alarms, and do fail damaged models."""

import copy

import numpy as np
import pytest
import tiny
import torch

from tokengraft.pipeline.evaluate.checks import check_writing, failures, undecided_samples
from tokengraft.pipeline.evaluate.generation import MOST_ROUNDS, Prompts, sample_until_decided, source_round
from tokengraft.pipeline.evaluate.generation_scores import Language, score_generation
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.vocab.files import as_vocabulary


@pytest.fixture(scope="module")
def judged(source_model, source_tokenizer, english):
    """Gives the titles of the checks that a model fails against the source, and the texts that it took."""
    vocabulary, languages = as_vocabulary(source_tokenizer), [Language(english)]
    passages = tiny.documents(tiny.ENGLISH, seed=1)
    prompts, source = Prompts(passages, {"en": passages}, 15), Scorer(source_model, vocabulary)

    def judge(model, seed=0):
        readers = {"source": source, "trained": Scorer(model, vocabulary)}
        first = source_round(source, prompts, seed, ["continuations", "copies"])
        _, scores = sample_until_decided(first, readers.get, vocabulary, prompts, languages, 0, (seed, 100 + seed))
        return {one.title for one in failures(check_writing(*scores.values()))}, scores["trained"]["texts"]

    return judge


def test_the_source_passes_against_itself_with_another_seed(judged, source_model):
    outcomes = [judged(source_model, seed) for seed in range(20)]
    assert sum(not failed for failed, _ in outcomes) >= 19
    assert np.median([texts for _, texts in outcomes]) < 15 * MOST_ROUNDS


def with_head(model, change):
    damaged = copy.deepcopy(model)
    damaged.lm_head.weight = torch.nn.Parameter(change(model.lm_head.weight.detach().clone()))
    return damaged


def test_a_model_that_loops_fails(judged, source_model):
    failed, _ = judged(with_head(source_model, lambda head: head * 100))
    assert "written text that repeats" in failed


def test_a_model_that_writes_nonsense_fails_at_the_first_look(judged, source_model):
    failed, texts = judged(with_head(source_model, lambda head: head.roll(1, 0)))
    assert {"the source's bits per written byte", "texts that leave the language"} & failed and texts <= 30


def simulated(rng, source_rate, result_rate):
    """Whether models that go wrong in every way at these rates, each independently, pass."""
    counts = {"bytes": 9, "tokens": 3, "new_tokens": 0, "fewest_tokens": 3, "source_tokens": 3, "source_nats": 1}
    sizes = {"continuations": 15, "copies": 24, "chat.old": 15, "chat.new": 15, "tool_calls": 4}
    written, kinds = {name: {kind: [] for kind in sizes} for name in ("source", "trained")}, set(sizes)
    for _ in range(MOST_ROUNDS):
        for own, rate in zip(written.values(), (source_rate, result_rate), strict=True):
            for kind in sorted(kinds):
                texts = [
                    {"prompt": "a", "text": "b", "kind": "word" if i % 5 else "json"} | counts
                    for i in range(sizes[kind])
                ]
                for text, (first, second) in zip(texts, (rng.random((len(texts), 2)) < rate).tolist(), strict=True):
                    text |= {"broken": first, "followed": not first, "stopped": not second}
                own[kind].append(texts)
        scores = score_generation(written, [Language(["abc"])], 0)
        if not (kinds := undecided_samples(*scores.values())):
            break
    return not failures(check_writing(*scores.values()))


@pytest.mark.parametrize(("rates", "least", "most"), [((0.1, 0.1), 19, 20), ((0.1, 0.5), 0, 1)])
def test_noisy_rates_are_told_from_worse_ones(rates, least, most):
    assert least <= sum(simulated(np.random.default_rng(seed), *rates) for seed in range(20)) <= most
