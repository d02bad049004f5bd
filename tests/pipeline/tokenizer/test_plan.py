"""The choice among vocabulary plans, on prices that are worked out on paper."""

import numpy as np
import pytest

from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.tokenizer.grow import Prices
from tokengraft.pipeline.tokenizer.plan import Planner, ServedModel

ROWS, WIDTH, BACKBONE = 100_000, 1000, 250_000_000
COUNTS = np.arange(0, 4001, 100)


def saving(merges):
    return 0.07 * np.log1p(merges / 400)


def chosen(reading_share=0.5, max_loss=0.05, tied=True, may_untie=True, cut=0.01, scale=1.0):
    """`cut` is of retained text, once half of the tokens are dropped."""
    model = ServedModel(ModelCost(BACKBONE, WIDTH), BACKBONE + ROWS * WIDTH * (2 - tied), ROWS, tied, may_untie)
    prices = Prices([], COUNTS * 0, COUNTS, saving(COUNTS), COUNTS * 0, 2 * saving(COUNTS) ** 2)
    cuts = cut * (np.arange(90_000) / 50_000) ** 3
    planner = Planner(model, reading_share, ROWS, prices, cuts / 10, cuts, scale)
    priced, read_only = np.arange(1, len(COUNTS))[:, None], np.arange(0, 20_001, 500)
    plans = planner.plans(priced, read_only, saving(COUNTS[priced] + read_only))
    return planner.point(plans, plans.fastest(max_loss))


def test_it_drops_writes_and_reads_within_the_limits():
    plan = chosen()
    assert min(plan["dropped"], plan["written"], plan["read_only"]) > 0
    assert plan["vocab_size"] == ROWS - plan["dropped"] + plan["written"] + plan["read_only"]
    assert BACKBONE + 2 * WIDTH * plan["vocab_size"] <= 1.05 * (BACKBONE + WIDTH * ROWS)
    assert plan["loss"] <= 0.05 and plan["retained_loss"] <= 0.03
    assert plan["speed"] == pytest.approx(2 / (1 / plan["prefill"] + 1 / plan["decode"]), abs=1e-3)


def test_the_reading_share_moves_the_gain_between_prefill_and_decode():
    writing, reading = chosen(0, tied=False), chosen(1, tied=False)
    assert writing["read_only"] == 0 and writing["decode"] > reading["decode"]
    assert reading["prefill"] > writing["prefill"] and reading["loss"] < writing["loss"]


@pytest.mark.parametrize("cause", [{"may_untie": False}, {"cut": 0.2}], ids=str)
def test_with_no_room_for_an_lm_head_it_stays_tied(cause):
    plan = chosen(**cause)
    assert plan["tied"] and plan["read_only"] == 0 and plan["written"] > 0 and plan["retained_loss"] <= 0.03


def test_it_unties_for_written_tokens_alone():
    plan = chosen(0)
    assert not plan["tied"] and plan["read_only"] == 0


def test_a_lower_limit_or_a_measured_miss_gives_up_speed():
    assert chosen(max_loss=0.03)["speed"] < chosen()["speed"] > chosen(scale=2)["speed"]


def test_answers_bound_the_saving_where_bits_per_byte_would_not():
    lenient, lax = chosen(1, 0.15, tied=False), chosen(1, 0.3, tied=False)
    assert lenient["loss"] < 0.02 and lenient["saved"] < lax["saved"]
