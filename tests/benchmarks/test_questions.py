"""The scorer of questions about a passage."""

import pytest
import tiny
import torch
from questions import f1, f1_lost, greedy_replies

# Granite 4's, which has its own forward pass and cache.
GRANITE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE |= {"position_embedding_type": "rope", "shared_intermediate_size": 48, "mamba_n_heads": 2}


def test_f1_counts_pairs_of_characters_against_the_nearest_answer():
    assert f1("Die Broncos.", ["Panthers", "die broncos"]) == 1
    assert f1("東京駅", ["東京"]) == pytest.approx(2 * 2 / 5)
    assert f1("", ["?"]) == f1("ab", ["ba"]) == 0


def test_the_error_of_a_loss_is_paired_and_by_passage():
    assert f1_lost([[1, 1], [0.5, 0.5]], [[1, 0.5], [0, 0.5]]) == (0.25, 0)
    assert f1_lost([[1, 1], [1, 1]], [[0, 0], [1, 1]]) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(("architecture", "config"), [("llama", {}), ("granitemoehybrid", GRANITE)])
def test_replies_that_share_a_passage_are_those_of_each_prompt_alone(source_tokenizer, architecture, config):
    model = tiny.model(source_tokenizer, architecture, initializer_range=0.3, **config).double()
    groups = [[[*range(5, 25), 40], [*range(5, 25), 41, 42, 43]], [[7, 8, 9], [7, 8, 9, 50], [7, 8, 60]]]

    def alone(prompt):
        ids = list(prompt)
        for _ in range(16):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        return ids[len(prompt) :]

    whole = [alone(prompt) for group in groups for prompt in group]
    stop = whole[1][3]
    expected = [reply[: [*reply, stop].index(stop)] for reply in whole]
    assert greedy_replies(model, groups, stop) == expected and len(set(map(len, expected))) > 1
