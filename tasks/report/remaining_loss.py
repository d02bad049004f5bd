"""Where the remaining loss sits."""

import math

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.report.labels import labels_of
from tokengraft.tasks.report.token_usage import TokenUsage
from tokengraft.tasks.stages.evaluate import TOKEN_COSTS

_BANDS = {"never": 0, "1–9": 1, "10–99": 10, "100–999": 100, "1,000+": 1000}
_WORST = 12


def token_bits(usage: TokenUsage, model: str = "trained") -> tuple[np.ndarray, np.ndarray]:
    """Each token's count in the scored passages, and the bits that they cost in all. Zeros before `eval`."""
    counts, bits = np.zeros(len(usage.target), np.int64), np.zeros(len(usage.target))
    if costs := usage.record.read("eval", TOKEN_COSTS).get(model):
        counts[costs["ids"]], bits[costs["ids"]] = costs["counts"], np.array(costs["nats"]) / math.log(2)
    return counts, bits


def remaining_loss(usage: TokenUsage) -> Json:
    (counts, bits), (_, initial) = token_bits(usage), token_bits(usage, "init")
    sizes = counts * usage.target.lengths
    if not (sizes.any() and bits.any()):
        return {}

    def rows(groups: dict[str, np.ndarray]) -> list[Json]:
        return [
            {
                "name": name,
                "tokens": int(counts[members].sum()),
                "text_share": sizes[members].sum() / sizes.sum(),
                "loss_share": bits[members].sum() / bits.sum(),
                "init": initial[members].sum() / sizes[members].sum(),
                "trained": bits[members].sum() / sizes[members].sum(),
            }
            for name, members in groups.items()
            if sizes[members].any()
        ]

    bands = np.digitize(usage.frequencies, list(_BANDS.values())) - 1
    # One unlucky place says little about a token.
    candidates = np.flatnonzero(counts >= min(2, counts.max()))
    worst = candidates[np.argsort(-bits[candidates] / counts[candidates], kind="stable")[:_WORST]].tolist()
    return {
        "by_kind": rows({"shared": ~usage.is_new, "new": usage.is_new}),
        "by_frequency": rows({name: bands == i for i, name in enumerate(_BANDS)}),
        "worst": [
            {
                "label": label,
                "kind": "new" if usage.is_new[i] else "shared",
                "count": int(counts[i]),
                "init": initial[i] / counts[i],
                "trained": bits[i] / counts[i],
            }
            for i, label in zip(worst, labels_of(usage.target, worst), strict=True)
        ],
    }
