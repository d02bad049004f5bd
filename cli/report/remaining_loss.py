"""Where the remaining loss sits."""

import math

import numpy as np

from tokengraft.cli.report.evidence import Evidence
from tokengraft.cli.report.labels import labels_of
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.stages.evaluate import TOKEN_COSTS

_BANDS = {"never": 0, "1–9": 1, "10–99": 10, "100–999": 100, "1,000+": 1000}
_WORST = 12


def token_bits(evidence: Evidence, model: str = "trained") -> tuple[np.ndarray, np.ndarray]:
    """Each token's count in the scored passages, and the bits that they cost in all. Zeros before `eval`."""
    counts, bits = np.zeros(len(evidence.target), np.int64), np.zeros(len(evidence.target))
    if costs := evidence.subject.read("eval", TOKEN_COSTS).get(model):
        counts[costs["ids"]], bits[costs["ids"]] = costs["counts"], np.array(costs["nats"]) / math.log(2)
    return counts, bits


def remaining_loss(evidence: Evidence) -> Json:
    (counts, bits), (_, initial) = token_bits(evidence), token_bits(evidence, "init")
    sizes = counts * evidence.target.lengths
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

    bands = np.digitize(evidence.frequencies, list(_BANDS.values())) - 1
    # One unlucky place says little about a token.
    candidates = np.flatnonzero(counts >= min(2, counts.max()))
    worst = candidates[np.argsort(-bits[candidates] / counts[candidates], kind="stable")[:_WORST]].tolist()
    return {
        "by_kind": rows({"shared": ~evidence.is_new, "new": evidence.is_new}),
        "by_frequency": rows({name: bands == i for i, name in enumerate(_BANDS)}),
        "worst": [
            {
                "label": label,
                "kind": "new" if evidence.is_new[i] else "shared",
                "count": int(counts[i]),
                "init": initial[i] / counts[i],
                "trained": bits[i] / counts[i],
            }
            for i, label in zip(worst, labels_of(evidence.target, worst), strict=True)
        ],
    }
