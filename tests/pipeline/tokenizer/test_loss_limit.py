import numpy as np
import pytest

from tokengraft.pipeline.evaluate.intervals import paired_rise
from tokengraft.pipeline.tokenizer.loss_limit import AIMED_SHARE, near_miss, rule_on

POINTS = [{"vocab_size": 1000 + 100 * n, "saved": 0.05 * n, "loss": 0.01 * n} for n in range(5)]
TRADE = {"points": POINTS, "chosen": POINTS[-1], "max_loss": 0.05}


def test_a_loss_with_room_to_spare_stands():
    assert rule_on(0.044, 0.005, 0.05, TRADE, 1.0, True)["kept"]


def test_estimates_are_corrected_by_what_was_measured_on_top_of_earlier_corrections():
    assert rule_on(0.08, 0.005, 0.05, TRADE, 1.5, True)["next_scale"] == 3.0


def test_a_loss_that_only_its_error_takes_over_the_limit_still_gives_a_smaller_vocabulary():
    ruling = rule_on(0.03, 0.021, 0.05, TRADE, 1.0, True)
    assert "too near" in ruling["says"] and ruling["next_scale"] * TRADE["chosen"]["loss"] > AIMED_SHARE * 0.05


@pytest.mark.parametrize(("loss", "may_shrink", "words"), [(0.2, True, "no smaller"), (0.08, False, "smaller twice")])
def test_a_limit_that_cannot_be_kept_is_warned_of(caplog, loss, may_shrink, words):
    ruling = rule_on(loss, 0.005, 0.05, TRADE, 1.0, may_shrink)
    assert not (ruling["kept"] or ruling["next_scale"]) and words in caplog.text


@pytest.mark.parametrize(("loss", "is_near"), [(0.039, False), (0.041, True), (0.069, True), (0.071, False)])
def test_a_near_miss_lacks_two_standard_errors_of_room_and_is_over_by_less_than_the_late_gain(loss, is_near):
    assert bool(near_miss(loss, 0.005, 0.05, 1024, 0.02)) == is_near


@pytest.mark.parametrize("loss", [0.041, 0.046, 0.06])
def test_a_near_miss_says_when_the_first_budget_would_not_keep_the_vocabulary(loss):
    shrinks = bool(rule_on(loss, 0.005, 0.05, TRADE, 1.0, True)["next_scale"])
    assert ("smaller vocabulary" in near_miss(loss, 0.005, 0.05, 1024, 0.02)) == shrinks == (loss > 0.045)


def test_the_standard_error_is_the_spread_of_the_rise_over_other_passages():
    draw = np.random.default_rng(0)
    before = draw.uniform(200, 900, (2000, 24))
    rises, errors = np.transpose(list(map(paired_rise, before, before * draw.normal(1.05, 0.02, before.shape))))
    assert rises.mean() == pytest.approx(0.05, abs=1e-3) and errors.mean() == pytest.approx(rises.std(), rel=0.1)
