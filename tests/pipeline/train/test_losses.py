"""Each loss and its gradient, against a dense reference that runs stock models on whole matrices."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.func import functional_call
from training import disturb, engine_for
from transformers import AutoModelForCausalLM

from tokengraft.pipeline.model.softmax import VocabSubset, inclusion_probabilities
from tokengraft.pipeline.teacher.teacher import Teacher
from tokengraft.pipeline.train import student
from tokengraft.pipeline.train.alm import ALM
from tokengraft.pipeline.train.losses import KL, CrossEntropy, HiddenStates, ProjectedKL, mixture_weight
from tokengraft.pipeline.vocab.files import load_vocabulary


class Dense:
    """One batch, as stock transformers computes it with the weights that training would write."""

    def __init__(self, spec, folder):
        self.engine = engine_for(spec, folder)
        disturb(self.engine)
        self.phase, self.student = self.engine.recipe.phases[-1], self.engine.recipe.student
        self.source, self.vocabulary = AutoModelForCausalLM.from_pretrained(spec.source), load_vocabulary(spec.source)
        self.stock = AutoModelForCausalLM.from_pretrained(spec.start)
        # From a word's start, so that tokenizing its text gives the teacher's tokens.
        batch = self.phase.batches(range(1), range(1))
        self.target, text = (
            batch.vocabulary,
            " моя сестра бачить старий ранок. кіт малює 12 книжок. the cat sees місто.",
        )
        windows = np.stack([self.target.encode([text * 3])[0][:24], self.target.encode([text[11:] * 3])[0][:24]])
        self.batch = replace(self.phase.batches.of(windows), is_prose=np.array([True, False]))

    def student_outputs(self):
        embedder, ids = self.student.embedder, torch.arange(self.stock.config.vocab_size)
        table = self.stock.get_input_embeddings().weight.detach() + embedder._embedding_change(ids)
        head = table if embedder.tied else self.stock.lm_head.weight.detach() + embedder._head_change(ids)[0]
        weights = {"model.embed_tokens.weight": table, "lm_head.weight": head}
        for name, layer in self.student.model.named_modules():
            if hasattr(layer, "lora_A"):
                change = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
                weights[f"{name}.weight"] = layer.base_layer.weight + change
        outputs = functional_call(self.stock, weights, self.batch.examples.inputs, {"output_hidden_states": True})
        return outputs.logits.log_softmax(-1), outputs.hidden_states

    @torch.no_grad()
    def teacher_outputs(self, window):
        """Its ids, log-probabilities and states, and by the student's position its own that has read the same bytes."""
        ids = self.vocabulary.encode([self.target.decode(window)])[0]
        outputs = self.source(torch.tensor([[self.vocabulary.start, *ids]]), output_hidden_states=True)
        own, its = (
            np.append(0, v.lengths[t].cumsum())[:-1] for v, t in ((self.target, window), (self.vocabulary, ids))
        )
        places = {p: its.tolist().index(size) for p, size in enumerate(own) if size in its}
        return ids, outputs.logits[0].log_softmax(-1), [states[0] for states in outputs.hidden_states], places

    def check(self, loss, expected):
        found, parts = self.student(self.batch, [loss])[0], list(self.engine.trained.values())
        assert found.item() == pytest.approx(expected.item(), rel=1e-3) and abs(expected.item()) > 0.01
        gradients = (torch.autograd.grad(value, parts, materialize_grads=True) for value in (found, expected))
        found, expected = (torch.cat([part.flatten() for part in one]) for one in gradients)
        assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.fixture(scope="module", params=["extension", "replacement"])
def dense(request, tmp_path_factory):
    return Dense(request.getfixturevalue(request.param), tmp_path_factory.mktemp("dense"))


@pytest.fixture(params=[1 << 25, 5000], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(student, "LOGITS_PER_BLOCK", request.param)


def test_cross_entropy(dense, blocks):
    logs, labels = dense.student_outputs()[0].flatten(0, 1), dense.batch.examples.labels
    dense.check(CrossEntropy(), -logs[range(len(labels)), labels].sum())


def test_hidden_states(dense):
    states, expected = dense.student_outputs()[1], 0
    for row, window in enumerate(dense.batch.windows):
        *_, wanted, places = dense.teacher_outputs(window)
        for depth, (own, its) in ((depth, pair) for depth in (2, 4) for pair in places.items()):
            error = (states[depth][row, own] - wanted[depth][its]).square().sum()
            expected += torch.log1p(error / wanted[depth][its].square().sum())
    dense.check(HiddenStates(teacher=dense.phase.losses[-1].teacher, depths=(2, 4)), expected)


def test_kl_from_a_model_with_the_same_vocabulary(dense, blocks):
    logs = dense.student_outputs()[0]
    torch.manual_seed(0)
    other = AutoModelForCausalLM.from_config(dense.stock.config).eval().requires_grad_(False)
    wanted = other(dense.batch.examples.inputs).logits[..., : len(dense.target)].softmax(-1)
    expected = (wanted * (wanted.log() - logs[..., : len(dense.target)])).sum()
    dense.check(KL(teacher=Teacher(other, dense.target)), expected)


def test_kl_from_the_source_through_the_projection(dense, blocks):
    loss, logs, expected = replace(dense.phase.losses[-1], prose_weight=0.3), dense.student_outputs()[0], 0
    matrix, cuts = (torch.tensor(part.toarray()) for part in (loss.projection.matrix, loss.projection.cuts))
    for row, (window, weight) in enumerate(zip(dense.batch.windows, (0.3, 1.0), strict=True)):
        ids, wanted, _, places = dense.teacher_outputs(window)
        for own, its in places.items():
            if matrix[window[own], ids[its]]:
                previous = ids[its - 1] if its else dense.vocabulary.start
                kept = (wanted[its] + cuts[previous]).exp() * matrix.any(0)
                given = (logs[row, own, : len(matrix)].exp() @ matrix + 1e-20).log()
                expected += weight * (given[ids[its]] - kept / kept.sum() @ given)
    assert isinstance(loss, ProjectedKL)
    dense.check(loss, expected)


def test_approximate_likelihood_matching(dense):
    def boundary(logs, vocabulary):
        tokens = enumerate(vocabulary.tokens)
        return logs[[i for i, token in tokens if token[:1].isspace() or vocabulary.special[i]]].logsumexp(0)

    logs, expected, chunks = dense.student_outputs()[0], 0, 0
    for row, window in enumerate(dense.batch.windows):
        ids, wanted, _, places = dense.teacher_outputs(window)
        cuts = [(own, its) for own, its in places.items() if boundary(wanted[its], dense.vocabulary).exp() > 0.1]
        for (start, first), (end, last) in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            cost = -logs[row, range(start, end), window[start:end]].sum()
            given = cost - boundary(logs[row, end], dense.target) + 0.1
            aim = -wanted[range(first, last), ids[first:last]].sum() - boundary(wanted[last], dense.vocabulary) + 0.1
            expected, chunks = expected + given - aim - aim * (given / aim).log() - cost, chunks + 1
    assert chunks > 6
    dense.check(ALM(teacher=Teacher(dense.source.requires_grad_(False), dense.vocabulary)), expected)


def test_a_new_token_counts_towards_its_first_piece(extension, tmp_path):
    matrix = engine_for(extension, tmp_path).recipe.phases[-1].losses[-1].projection.matrix
    source, target = load_vocabulary(extension.source), load_vocabulary(extension.start)
    new = range(len(source), len(target))
    assert min(matrix[i, source.split(target.tokens[i])[0]] for i in new) > 0.9


@pytest.mark.parametrize("body", ["frozen", "lora"])
def test_a_sampled_softmax_gives_the_whole_ones_gradient_on_average(extension, tmp_path, monkeypatch, body):
    monkeypatch.setattr("tokengraft.pipeline.train.batches.SOFTMAX_TOKENS", 60)
    engine = engine_for(extension, tmp_path, body=body)
    disturb(engine, 0.02)
    phase, parts = engine.recipe.phases[-1], list(engine.trained.values())
    batch = phase.batches(range(2), range(2))

    def gradient(subset):
        total = engine.recipe.student(replace(batch, subset=subset), phase.losses).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(total, parts, materialize_grads=True)])

    draw = partial(VocabSubset.sampled, phase.batches.inclusion, batch.windows.ravel(), np.random.default_rng(0))
    subsets, whole = [draw() for _ in range(12)], gradient(None)
    sampled = torch.stack(list(map(gradient, subsets))).mean(0)
    truncated = torch.stack([gradient(VocabSubset.shortlist(one.ids)) for one in subsets]).mean(0)
    assert len(batch.subset) < 0.6 * len(batch.vocabulary)
    assert (sampled - whole).norm() < min(0.05 * whole.norm(), 0.5 * (truncated - whole).norm())


def test_negative_samples_stand_for_the_whole_vocabulary():
    rng, counts = np.random.default_rng(0), 1e6 / np.arange(1, 5001) ** 1.5
    inclusion, logits = inclusion_probabilities(counts, 300), torch.randn(5000, generator=torch.manual_seed(0))
    assert inclusion.sum() == pytest.approx(300) and inclusion[:20].min() == 1
    subsets = (VocabSubset.sampled(inclusion, np.array([4999]), rng) for _ in range(300))
    totals = torch.stack([one.tail_bucket(logits[one.ids]) for one in subsets]).exp()
    assert totals.mean().item() == pytest.approx(logits.exp().sum().item(), rel=0.03)


def test_a_mixtures_weight_is_recovered():
    rng = np.random.default_rng(0)
    first, second = rng.dirichlet(np.full(50, 0.2), 2)
    drawn = rng.choice(50, 20000, p=0.3 * first + 0.7 * second)
    assert mixture_weight(first[drawn], second[drawn]) == pytest.approx(0.3, abs=0.02)
