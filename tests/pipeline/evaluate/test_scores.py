"""Scores, against cases worked out on paper."""

import math
import random

import numpy as np
import pytest
import tiny
import torch

from tokengraft import tasks
from tokengraft.pipeline.evaluate.intervals import Costs
from tokengraft.pipeline.evaluate.passages import choose_passages, hold_out
from tokengraft.pipeline.evaluate.score import bigram_costs, score_passages
from tokengraft.pipeline.evaluate.scorer import Scorer, answering, context_gain, gaps_in, name_recall
from tokengraft.pipeline.vocab.files import as_vocabulary


def uniform_scorer(tokenizer, size):
    model = tiny.model(tokenizer, "gpt_neox", vocab_size=size)
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    return Scorer(model, as_vocabulary(tokenizer))


def test_bits_per_byte_compares_across_tokenizers_and_perplexity_does_not():
    """Per token, the model with longer tokens looks worse."""
    letters = score_passages(uniform_scorer(tiny.listed("a", "b", "c", "d"), 256), ["abcd"])
    word = score_passages(uniform_scorer(tiny.listed("abcd"), 1024), ["abcd"])
    assert (letters["bits_per_byte"], word["bits_per_byte"]) == (8.0, 2.5)
    assert (letters["perplexity"], word["perplexity"]) == (256, 1024)


def test_every_window_has_one_start_token_and_every_token_is_scored_once(source_tokenizer):
    """Later windows need the start token too, and none may have it twice."""
    model, read = tiny.model(source_tokenizer, max_position_embeddings=8), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0][0].tolist()))
    costs = Scorer(model, as_vocabulary(source_tokenizer)).token_losses(np.arange(1, 21))
    assert read == [[0, *range(1, 8)], [0, *range(9, 16)], [0, 17, 18, 19]] and len(costs) == 20
    ids = torch.tensor([[0, 17, 18, 19, 20]])
    assert costs[16:].mean() == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_masked_models_cost_is_that_of_each_hidden_token(english):
    import architectures

    tokenizer = architectures.tokenizer_for("roberta", english)
    model, ids = architectures.build("roberta", tokenizer), np.arange(20, 25)
    expected = []
    for i in range(5):
        read = torch.tensor([tokenizer.bos_token_id, *ids, tokenizer.eos_token_id])
        read[i + 1] = tokenizer.mask_token_id
        expected.append(-model(read[None]).logits[0, i + 1].log_softmax(-1)[ids[i]].item())
    assert Scorer(model, as_vocabulary(tokenizer)).token_losses(ids) == pytest.approx(expected, rel=1e-4)


def test_the_bigram_floor_is_kneser_ney():
    # The stream is END a b a b END, so `b` follows `a` twice, and each of the three tokens follows 1, 2 and 1 others.
    costs = bigram_costs(as_vocabulary(tiny.listed("a", "b")), ["abab"], ["ab"])
    first, second = 0.25 + 0.75 * 2.5 / 5.5, 1.25 / 2 + 0.75 / 2 * 1.5 / 5.5
    assert costs.nats == [pytest.approx(-math.log(first * second))]


def test_a_model_that_ignores_its_context_gains_nothing_from_it(source_tokenizer, english):
    scorer, passages = uniform_scorer(source_tokenizer, len(source_tokenizer)), english[:4]
    assert context_gain(scorer, passages).bits_per_byte == pytest.approx(0, abs=1e-6)
    mentioned, unmentioned = name_recall(scorer, passages)
    assert mentioned.nats == pytest.approx(unmentioned.nats)


def test_an_interval_holds_the_score_and_narrows_with_more_text():
    draws = np.random.default_rng(0).uniform(1, 2, 400).tolist()
    few, many = (Costs(own, [1] * len(own)).summary("score") for own in (draws[:10], draws))
    assert few["score_interval"][0] < few["score"] < few["score_interval"][1]
    assert np.ptp(many["score_interval"]) < np.ptp(few["score_interval"]) / 3


def test_all_passages_cover_the_whole_text():
    documents = ["слово " * 500 + "end", "x" * 2500]
    passages = choose_passages(documents, "all")
    assert "".join(passages) == "".join(documents) and max(len(text.encode()) for text in passages) <= 1000


def prose(count, words, seed=0):
    draw = random.Random(seed)
    return [" ".join(f"{draw.getrandbits(24):x}" + draw.choice(["", "."]) for _ in range(words)) for _ in range(count)]


def test_passages_are_the_openings_of_evenly_spaced_documents_and_stretches_from_inside_them():
    documents = prose(30, 600)
    chosen = hold_out({"test": documents}, {}, [prose(9, 600, seed=1)], 6).test
    assert chosen.first == choose_passages(documents, 6)
    places = [max(document.find(text) for document in documents) for text in chosen.inside]
    assert len(places) == 6 and min(places) > 900
    assert len(hold_out({"test": prose(1, 9000)}, {}, [], 6).test.inside) == 11
    assert not hold_out({"test": [*prose(9, 99), *prose(1, 170, seed=1)]}, {}, [], 10).test.inside


def test_no_passage_is_text_that_training_saw():
    (prompt,), bodies = prose(1, 170, seed=2), prose(12, 400)
    training = [[prompt + text for text in prose(5, 99, seed=1)], ["Quoted: " + bodies[0]]]
    chosen = hold_out({"test": [f"{prompt} {body}" for body in bodies]}, {"x": bodies[:3]}, training, 4)
    assert len(chosen.test.first) == 4
    for own in (chosen.test, chosen.languages["x"]):
        for text in (*own.first, *own.inside, *own.spare):
            assert text[300:400] not in prompt + bodies[0] or len(text) < 400


def test_test_text_that_training_saw_whole_is_named(caplog):
    documents = prose(3, 200)
    assert hold_out({"test": documents}, {}, [documents], 2).test.first
    assert "Training saw all of the test text" in caplog.text


@pytest.mark.parametrize(
    "passage",
    [
        "Die Brücke über die Weser wurde 1962 in Bremerhaven gebaut, und später von einer Versicherung verkauft.",
        "東京駅は日本の鉄道の中心で、毎日たくさんのビジネスマンが新幹線に乗り換えるためにやって来ます。",
        "भारत की राजधानी दिल्ली यमुना नदी के किनारे बसी है और यहाँ लाखों लोग रहते हैं।",
    ],
)
def test_a_gap_is_filled_by_one_word_of_the_passage_in_any_script(passage):
    gaps = gaps_in(passage)
    assert len(gaps) > 1
    for quote, answer in gaps:
        assert quote.replace("___", answer) in passage and not any(other in quote for _, other in gaps)


def test_answering_costs_only_the_answers_after_the_first(source_tokenizer):
    scorer = uniform_scorer(source_tokenizer, len(source_tokenizer))
    passage = "my sister remembers a green tree, and then the teacher paints the house by the river every morning"
    answers = [f"{answer}\n" for _, answer in gaps_in(passage)[1:]]
    costs = answering(scorer, [passage, "a b c"])
    assert costs.nats == [pytest.approx(len(scorer.encode(*answers)) * math.log(len(source_tokenizer)))]
    assert costs.bytes == [len("".join(answers))]


@pytest.mark.slow
def test_the_control_is_the_source_given_the_same_training(workflow, outputs):
    longer = {"train.sequence_length": 512, "train.tokens": 8192}
    metrics = tasks.run(
        workflow,
        settings={"eval.control": True, "eval.long_context": 256, "init.method": "retok"} | longer,
        outputs=outputs,
    )["metrics"]
    assert metrics["control"]["bytes_per_token"] == metrics["source"]["bytes_per_token"]
    assert metrics["control"]["bits_per_byte"] < metrics["source"]["bits_per_byte"]
    assert metrics["trained"]["long_context"]["tokens"] == 256
    assert len({metrics[name]["text_sha256"] for name in ("source", "init", "trained", "control")}) == 1
