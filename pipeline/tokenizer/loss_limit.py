"""Keeping an extension's loss within its limit: what to aim for, and what follows from the loss that was measured."""

import logging
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:  # planning imports this module, and must start quickly
    from tokengraft.pipeline.tokenizer.request import Trade

log = logging.getLogger(__name__)

AIMED_SHARE = 0.8
"""Of the limit. The rest is for the errors of the estimate and of the measure, so that one training mostly does."""
NEXT_TO_NO_SAVING = 0.01
MOST_SHRINKS = 2
# In standard errors. The test text is other text, and must pass too.
_ROOM = 1.0
# More training gives up no saving, so it is tried sooner. `check` judges the insides of documents apart, on fewer
# passages, so its figure differs from validation's by about this much.
_ROOM_FOR_TRAINING = 2.0
# Of the loss with that room. Where the room alone is over the limit, this still makes the vocabulary smaller.
_LEAST_CORRECTION = 0.9


class Ruling(TypedDict):
    kept: bool
    next_scale: float | None
    """If a smaller vocabulary is to be tried: what its estimates of loss must be multiplied by."""
    says: str


def rule_on(loss: float, error: float, limit: float, trade: "Trade | None", scale: float, may_shrink: bool) -> Ruling:
    """`loss` is what the trade's chosen point lost on validation text. Its estimates were multiplied by `scale`."""
    found, most = _lost(loss, error), loss + _ROOM * error
    if most <= limit:
        return Ruling(kept=True, next_scale=None, says=f"The model {found}, within the limit of {limit:.1%}.")
    missed = _missed(loss, error, limit)
    cause = "no smaller vocabulary is expected to keep it" if may_shrink else "it has been made smaller twice"
    if may_shrink and trade and (expected := trade["chosen"]["loss"]) > 0:
        ratio = max(loss, _LEAST_CORRECTION * most) / expected
        useful = (point for point in trade["points"] if point["saved"] >= NEXT_TO_NO_SAVING)
        if any(ratio * point["loss"] < AIMED_SHARE * limit for point in useful):
            size = trade["chosen"]["vocab_size"]
            says = f"With {size:,} tokens the model {missed}, so it is made again with fewer."
            return Ruling(kept=False, next_scale=round(scale * ratio, 3), says=says)
    log.warning(says := f"The model {missed}, and {cause}. tokenizer.max_loss sets that limit.")
    return Ruling(kept=False, next_scale=None, says=says)


def near_miss(loss: float, error: float, limit: float, budget: int, late_gain: float) -> str | None:
    """What to say of a loss that the test text may well find over the limit, if twice the budget should mend it.

    Doubling is expected to gain what the second half of the training did.
    """
    if not loss - late_gain <= limit < loss + _ROOM_FOR_TRAINING * error:
        return None
    instead = ", but may give a smaller vocabulary" if loss + _ROOM * error > limit else ""
    return (
        f"Trained on {budget:,} tokens, the model {_missed(loss, error, limit)}. It was still improving, "
        f"so it is trained again on twice as many. Setting train.tokens={budget} prevents that{instead}."
    )


def _lost(loss: float, error: float) -> str:
    return f"lost {loss:.1%} ± {error:.1%} on validation text"


def _missed(loss: float, error: float, limit: float) -> str:
    return f"{_lost(loss, error)}, {'over' if loss > limit else 'too near'} the limit of {limit:.1%}"
