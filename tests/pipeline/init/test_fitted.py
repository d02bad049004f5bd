"""The default initializer, on tiny models that have learned a grammar."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch

from tokengraft.pipeline import InputError, transplant
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.evaluate.score import score_passages
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.init.fitted import embeddings, probe
from tokengraft.pipeline.init.fitted.evidence import gather_evidence
from tokengraft.pipeline.init.fitted.newton import fit_shares
from tokengraft.pipeline.model.lm_head import constant_direction, indicator_direction
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import as_vocabulary

UNSEEN = {"uk": tiny.documents(tiny.UKRAINIAN, 6, seed=1), "en": tiny.documents(tiny.ENGLISH, 6, seed=1)}


def cost(model, tokenizer, language="uk"):
    return score_passages(Scorer(model, as_vocabulary(tokenizer)), UNSEEN[language])["bits_per_byte"]


@pytest.fixture(scope="module", autouse=True)
def few_held_out_tokens():
    with patch.object(probe, "_FEWEST_TOKENS", 2048):
        yield


@pytest.fixture(scope="module")
def graft(source_model, source_tokenizer, target_tokenizer, english, ukrainian):
    def make(method="fitted", texts=ukrainian, model=source_model, target=target_tokenizer, **options):
        return transplant(model, source_tokenizer, target, method, texts, **({"retain": english} | options))

    return make


@pytest.fixture(scope="module")
def fitted(graft):
    return graft()


@pytest.fixture(scope="module")
def retok(graft):
    return graft("retok")


@pytest.fixture(scope="module")
def biased(source_tokenizer, english, ukrainian):
    return tiny.pretrained(source_tokenizer, [*english, *ukrainian[:10]], "phi", steps=60)


@pytest.fixture(scope="module")
def extension(source_tokenizer):
    extended = copy.deepcopy(source_tokenizer)
    extended.add_tokens([" " + word for slot in tiny.UKRAINIAN for word in slot if " " not in word])
    return extended


@pytest.mark.parametrize("architecture", ["gpt_neox", "phi", "gemma2"])
def test_it_beats_the_plain_methods(graft, source_tokenizer, target_tokenizer, english, ukrainian, architecture):
    model = tiny.pretrained(source_tokenizer, [*english, *ukrainian[:10]], architecture, steps=60)
    before = {name: part.clone() for name, part in model.state_dict().items()}
    fitted, retok = (cost(graft(method, model=model), target_tokenizer) for method in ("fitted", "retok"))
    assert fitted < (1 if architecture == "gemma2" else 0.8) * retok  # Gemma 2 gets no head of its own
    assert all(part.equal(before[name]) for name, part in model.state_dict().items())


def test_the_head_predicts_tokens_about_as_often_as_they_occur(fitted, retok, target_tokenizer):
    ids = torch.from_numpy(as_vocabulary(target_tokenizer).stream(UNSEEN["uk"]))[:1000]
    observed = torch.bincount(ids, minlength=len(target_tokenizer)) / len(ids)
    errors = [(model(ids[None]).logits[0].softmax(-1).mean(0) - observed).abs().sum() for model in (fitted, retok)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("rows", ["auto", "new"])
def test_an_extension_changes_only_new_tokens_and_their_pieces(graft, source_model, source_tokenizer, extension, rows):
    result, retok = (graft(method, target=extension, settings={"train.rows": rows}) for method in ("fitted", "retok"))
    assert cost(result, extension) < 0.8 * cost(retok, extension)
    old, source = len(source_tokenizer), Embeddings.of(source_model)
    assert Embeddings.of(result).input[:old].equal(source.input)
    changed = (Embeddings.of(result).head[:old] != source.head).any(1).nonzero()[:, 0].tolist()
    pieces = {i for token in extension.get_added_vocab() for i in source_tokenizer(token)["input_ids"]}
    assert set(changed) <= pieces and bool(changed) == (rows == "auto")


@pytest.mark.parametrize(("samples", "error"), [(1000, 1e-4), (100, 0.05)])
def test_the_tail_bucket_stands_for_every_token_that_is_not_fitted(biased, source_tokenizer, english, samples, error):
    source, fitted = Embeddings.of(biased), np.arange(250, 300)
    graft = tiny.graft(source_tokenizer, source_tokenizer, source, train=english[:50], validation=english[50:])
    with patch.object(probe, "_TAIL_SAMPLES", samples), torch.no_grad():
        reader, done = probe.Probe(graft, copy.deepcopy(biased), gather_evidence(graft, 8, 32), fitted), []
        half, whole = (reader.states(fitted, source.input[fitted], "", share, done) for share in (0.5, 1))
        ids = torch.from_numpy(np.insert(reader.evidence.windows, 0, graft.source.start, axis=1))
        expected = biased(ids, labels=ids).loss.item()
    assert 2 * len(half.labels) == len(whole.labels) == 8 * 32
    assert whole.losses(source.head[fitted], source.bias[fitted]).mean().item() == pytest.approx(expected, abs=error)


def test_a_token_that_begins_another_gets_the_states_that_it_has_alone(source_model):
    spellings = [[5, 6], [], [7, 8, 9], [5], [5, 6, 7], [7, 9], [5, 6]]
    with torch.no_grad():
        states = embeddings._last_piece_states(source_model, 0, Alignment.from_lists(spellings, 10))
    for found, ids in zip(states[-1], spellings, strict=True):
        alone = source_model(torch.tensor([[0, *ids]]), output_hidden_states=True).hidden_states[1][0, -1]
        torch.testing.assert_close(found, alone * bool(ids))


def test_a_tied_model_may_stay_tied(graft, fitted, retok, target_tokenizer):
    tied = graft(settings={"init.untie": False})
    assert tied.lm_head.weight is tied.get_input_embeddings().weight and not fitted.config.tie_word_embeddings
    assert cost(fitted, target_tokenizer) < cost(tied, target_tokenizer) < cost(retok, target_tokenizer)


def test_retention_can_be_traded_away(graft, target_tokenizer):
    kept, traded = (graft(settings={"corpus.retain_share": share}) for share in (0.3, 0))
    assert cost(kept, target_tokenizer, "en") < 0.8 * cost(traded, target_tokenizer, "en")


@pytest.mark.parametrize("texts", [["кіт бачить місто."], tiny.documents(tiny.UKRAINIAN, 3, 3)])
def test_it_is_no_worse_than_chance_on_almost_no_text(graft, target_tokenizer, texts):
    assert cost(graft(texts=texts), target_tokenizer) < cost(graft("random"), target_tokenizer)


def test_it_works_with_no_text_at_all(graft, retok, target_tokenizer):
    fitted = graft(texts=None, retain=None, settings={"corpus.generated_tokens": 4096})
    assert cost(fitted, target_tokenizer, "en") < cost(retok, target_tokenizer, "en")


def test_it_works_with_no_shared_token(source_model, source_tokenizer, ukrainian):
    target = tiny.listed(*sorted({" " + word for text in ukrainian for word in text.split()}))
    fitted, retok = (
        transplant(source_model, source_tokenizer, target, m, [" " + t for t in ukrainian], retain=[" кіт"])
        for m in ("fitted", "retok")
    )
    ids = torch.from_numpy(as_vocabulary(target).stream(["", " " + UNSEEN["uk"][0]]))[None]
    assert fitted(ids, labels=ids).loss < retok(ids, labels=ids).loss


def test_the_same_vocabulary_gives_the_same_model(source_model, source_tokenizer, english):
    ids = torch.arange(20)[None]
    assert transplant(source_model, source_tokenizer, source_tokenizer, texts=english, retain=english)(
        ids
    ).logits.equal(source_model(ids).logits)


def test_a_donor_and_further_signals_join_the_blend(graft, fitted, target_tokenizer, english, ukrainian):
    donor = tiny.pretrained(target_tokenizer, [*ukrainian, *english], hidden_size=16, steps=60)
    for richer in (graft(donor=donor), graft(settings={"init.signals": ["containers"]})):
        assert not richer.lm_head.weight.equal(fitted.lm_head.weight)
        assert cost(richer, target_tokenizer) < 1.1 * cost(fitted, target_tokenizer)


def test_bad_arguments_are_named(graft):
    for options, message in (
        ({"texts": "one string"}, "list"),
        ({"method": "omp"}, "donor"),
        ({"method": "best"}, "no method"),
    ):
        with pytest.raises(InputError, match=message):
            graft(**options)


def test_newtons_method_recovers_known_shares():
    generator, true = torch.Generator().manual_seed(0), torch.tensor([1.5, -0.7, 0.0])
    terms = torch.randn(4000, 8, 3, generator=generator)
    chosen = torch.multinomial((terms @ true).softmax(-1), 1, generator=generator)
    terms = terms.gather(1, ((torch.arange(8) + chosen) % 8)[..., None].expand(-1, -1, 3))
    found = fit_shares(terms, torch.zeros(4000, 8), torch.zeros(3), torch.zeros(3))
    assert found.tolist() == pytest.approx(true.tolist(), abs=0.08)


def test_shares_leave_a_start_at_which_the_softmax_is_saturated():
    terms = torch.tensor([[[1.0], [0.0]], [[0.0], [1.0]]]).repeat(2000, 1, 1) * 30
    assert abs(float(fit_shares(terms, torch.zeros(4000, 2), torch.ones(1), torch.ones(1)))) < 0.05


@pytest.mark.parametrize(("apart", "wanted"), [(0, 0), (30, 1)])
def test_retained_text_moves_the_head_only_if_its_states_differ(apart, wanted):
    states, is_retained = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0)), torch.arange(4000) < 400
    states[is_retained, 0] += apart
    read = (centred := states - states.mean(0)) @ indicator_direction(centred, is_retained)
    assert float(read[is_retained].mean() - read[~is_retained].mean()) == pytest.approx(wanted, abs=0.05)
    assert read[~is_retained].std() < 0.1


def test_the_constant_direction_reads_one_off_unseen_states():
    states = torch.from_numpy(np.random.default_rng(0).normal(3, 1, (2000, 64))).float()
    assert (states[1000:] @ constant_direction(states[:1000]) - 1).abs().mean() < 0.05


def test_a_chat_model_still_ends_its_turns(english, ukrainian):
    """A marker that the corpus lacks would be calibrated to never occur."""
    source, target = (
        tiny.byte_level(texts, size, (tiny.END, "<|end|>"))
        for texts, size in ((english, 330), ([*ukrainian, *english], 400))
    )
    source.chat_template = target.chat_template = "{% for m in messages %}{{ m.content }}!<|end|>{% endfor %}"
    model = tiny.pretrained(source, english)
    turns = torch.tensor([source(text[:60] + "!<|end|>")["input_ids"][-12:] for text in english])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        model(turns, labels=turns).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    result = transplant(model, source, target, texts=ukrainian, retain=english)
    ids = target(tiny.END + "the cat sees the house!", return_tensors="pt")["input_ids"]
    assert result(ids).logits[0, -1].argmax() == target.convert_tokens_to_ids("<|end|>")


def test_logits_stay_at_the_sources_level_so_that_its_rows_fit_in(graft, biased, target_tokenizer):
    model, target = copy.deepcopy(biased), as_vocabulary(target_tokenizer)
    ids, chances = torch.from_numpy(target.stream(UNSEEN["uk"]))[None, :200], []
    for _ in range(2):
        result = graft(model=model, settings={"init.overrides": {" бачить": " sees"}})
        chances.append(result(ids).logits.softmax(-1)[0, :, target.index[" бачить".encode()]].mean().item())
        model.lm_head.bias.data += 15  # changes no probability
    assert chances[1] == pytest.approx(chances[0], rel=0.05) and chances[0] < 0.3


def test_a_donor_with_another_vocabulary_is_refused(graft, source_model):
    with pytest.raises(InputError, match="donor has fewer rows"):
        graft("omp", donor=source_model)


def test_a_shared_bias_too_high_for_bf16_is_dropped(graft, biased):
    model = copy.deepcopy(biased)
    model.lm_head.bias.data += 1000
    assert graft(model=model)(torch.arange(20)[None]).logits.max() < 30
