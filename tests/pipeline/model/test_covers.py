"""Byte probabilities, against a sum over every token sequence."""

import math
from itertools import product

import numpy as np
import pytest
import tiny
import torch

from tokengraft import tasks
from tokengraft.pipeline import InputError, complete, next_byte_probabilities
from tokengraft.pipeline.model.covers import END, ByteModel
from tokengraft.pipeline.vocab.files import as_vocabulary

TOKENS = ("a", "b", "ab", "ba", "aab", "bb")


@pytest.fixture(scope="module", params=["llama", "gpt2", "mamba"])
def small(request):
    tokenizer = tiny.listed(*TOKENS)
    model = tiny.model(tokenizer, request.param, initializer_range=0.3)
    return model.requires_grad_(False), tokenizer


def brute_force(model, text):
    """The chance of each byte after the text, times the text's; and the chance of spelling just the text."""
    following, spelled = np.zeros(END + 1), 0.0
    for length in range(len(text) + 1):
        for ids in product(range(1, len(TOKENS) + 1), repeat=length):
            if not text.startswith(so_far := "".join(TOKENS[i - 1] for i in ids)):
                continue
            chances = model(torch.tensor([[0, *ids]])).logits[0].double().softmax(-1)
            chance = chances[range(length), list(ids)].prod().item()
            spelled += chance * (so_far == text)
            following[END] += chance * chances[-1, 0].item() * (so_far == text)
            for i, token in enumerate(TOKENS, 1):
                if len(whole := so_far + token) > len(text) and whole.startswith(text):
                    following[ord(whole[len(text)])] += chance * chances[-1, i].item()
    return following, spelled


@pytest.mark.parametrize("text", ["", "a", "aa", "abab", "baabb"])
def test_the_covers_sum_to_what_brute_force_gives(small, text):
    (model, tokenizer), (following, spelled) = small, brute_force(small[0], text)
    vocabulary = as_vocabulary(tokenizer)
    (found, _) = ByteModel(model, vocabulary, math.inf, math.inf).cover(np.array([0]), vocabulary.encode([text, "bab"]))
    assert math.exp(found.spelled) == pytest.approx(spelled, rel=1e-4) and found.spelled >= found.canonical - 1e-4
    assert next_byte_probabilities(model, tokenizer, text) == pytest.approx(following / following.sum(), abs=1e-4)


def test_one_beam_is_the_tokenizers_own_spelling(small):
    vocabulary = as_vocabulary(small[1])
    (found,) = ByteModel(small[0], vocabulary, 1, 0).cover(np.array([0]), vocabulary.encode(["aabbab"]))
    assert found.spelled == pytest.approx(found.canonical, abs=1e-4)


@pytest.mark.slow
def test_sampled_completions_follow_the_byte_probabilities(small):
    firsts = [complete(*small, "aa", 1, temperature=1, seed=seed)[:1] for seed in range(120)]
    assert firsts.count("b") / len(firsts) == pytest.approx(next_byte_probabilities(*small, "aa")[ord("b")], abs=0.13)


def test_a_prompt_that_ends_inside_a_token_is_completed(source_model, source_tokenizer):
    prompt = "the cat sees the hous"
    assert source_tokenizer.tokenize(" house") == ["Ġhouse"]
    ids = torch.tensor([[0, *source_tokenizer(prompt)["input_ids"]]])
    assert source_tokenizer.decode(source_model(ids).logits[0, -1].argmax())[0] != "e"
    assert complete(source_model, source_tokenizer, prompt, 4).startswith("e.")
    assert (
        next_byte_probabilities(source_model, source_tokenizer, "a dog loves the city. " * 5 + prompt)[ord("e")] > 0.9
    )


def test_a_prompt_may_end_inside_a_character(source_tokenizer, ukrainian):
    model = tiny.pretrained(source_tokenizer, ukrainian, steps=250)
    prompt = "кіт бачить".encode()[:-1]
    chances = next_byte_probabilities(model, source_tokenizer, prompt)
    assert chances[0x80:0xC0].sum() > 0.5  # the bytes that can end it
    assert complete(model, source_tokenizer, prompt, 2)[0].encode() == prompt[-1:] + bytes([chances.argmax()])
    with pytest.raises(InputError, match="not UTF-8 at byte 1"):
        complete(model, source_tokenizer, b"a\xffb")
    with pytest.raises(InputError, match="one string"):
        complete(model, source_tokenizer, ["a", "b"])


@pytest.mark.slow
def test_a_run_says_how_much_of_its_loss_is_segmentation(workflow, outputs):
    found = tasks.run(workflow, settings={"eval.prompts": 2}, outputs=outputs)["metrics"]["trained"]["segmentation"]
    assert 0 < found["gap"] == pytest.approx(found["canonical_bits_per_byte"] - found["summed_bits_per_byte"], abs=2e-4)
