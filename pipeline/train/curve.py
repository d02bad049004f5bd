"""What a validation curve says: when to stop, and whether more training would help."""

from collections.abc import Sequence

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.train.spec import Validation, plain_score

# Validation has stalled after so many scores, over at least this share of the steps, with none below the best.
_PATIENCE, _PATIENT_SHARE = 3, 0.2
# Of the steps taken. Validation that is flat at a high rate still falls while the rate does, so a stop cools down.
_COOLDOWN_SHARE = 0.25
_WORTHWHILE_GAIN = 0.001


def judged_score(point: Validation) -> float:
    return point.get("taught", plain_score(point))


def cooldown_steps(points: Sequence[Validation], taken: int, steps: int) -> int | None:
    """How many more steps to take, if these points have stalled and that ends sooner than `steps` would.

    They are of the steps at which all was training. The start is not among them: a high rate may leave it at first.
    """
    if len(points) <= _PATIENCE:
        return None
    best = min(points, key=judged_score)
    has_stalled = best not in points[-_PATIENCE:] and points[-1]["step"] - best["step"] >= _PATIENT_SHARE * steps
    more = max(1, round(_COOLDOWN_SHARE * taken))
    return more if has_stalled and taken + more < steps else None


def describe_curve(points: Sequence[Validation], stopped_early: bool) -> Json:
    """`late_gain` is the share by which validation fell after the last score of training's first half."""
    last, end = judged_score(points[-1]), points[-1]["step"]
    halfway = (end + 1) // 2 if end > 1 else 0
    early = min(judged_score(point) for point in points if point["step"] <= halfway)
    gain = 1 - last / early if early > 0 else 0.0
    has_turned = last > (1 + _WORTHWHILE_GAIN) * min(map(judged_score, points))
    helps = gain >= _WORTHWHILE_GAIN and not (stopped_early or has_turned or points[-1].get("doubtful"))
    return {"stopped_early": stopped_early, "late_gain": round(gain, 4), "more_would_help": helps}
