"""`vocab_size: auto`: the knee of the held-out compression curve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.merges import Merges

FEWEST_EXAMPLES = 20
"""A token seen less often than this gives `init` and `train` too little to go on."""
MOST_NEW_TOKENS = 131_072
_TOLERANCE = 0.01
_STEPS_PER_DOUBLING = 4
_ROUND_TO = 64
_EXAMPLES_WINDOW = 32


@dataclass(frozen=True)
class ModelCost:
    """Multiply-adds for each token read: the body's, and one head row's for each token in the vocabulary."""

    body: float
    row: float

    @classmethod
    def of(cls, config: Json) -> "ModelCost":
        config = config | (config.get("text_config") or {})

        def first(*keys: str, default: int) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

        width = first("hidden_size", "n_embd", "d_model", "dim", default=768)
        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=12)
        return cls(12 * layers * width**2, width)  # the usual estimate of a transformer's body


def candidate_sizes(least: int, most: int, base: int = 0) -> list[int]:
    """Round sizes in the range, spaced geometrically above `base`, and both ends."""
    steps = base + _ROUND_TO * 2 ** (np.arange(16 * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
    sizes = (np.round(steps / _ROUND_TO) * _ROUND_TO).astype(int).tolist()
    return sorted({least, most, *(size for size in sizes if least < size < most)})


def choose_size(
    sizes: Sequence[int], tokens: Sequence[float], examples: Sequence[float | None], text_bytes: int, cost: ModelCost
) -> Json:
    """The curve, with `chosen`: the smallest size that reads held-out text within 1% as cheaply as the cheapest,
    of those whose newest tokens have enough examples."""
    work = np.maximum(tokens, 1) * (cost.body + cost.row * np.array(sizes))
    eligible = np.logical_and.accumulate([count is None or count >= FEWEST_EXAMPLES for count in examples])
    chosen = sizes[int(np.argmax(eligible & (work <= (1 + _TOLERANCE) * work[eligible].min())))]
    points = [
        {
            "vocab_size": size,
            "bytes_per_token": round(text_bytes / max(1, length), 4),
            "relative_cost": round(float(own / work.min()), 4),
            "examples": count if count is None else round(count),
        }
        for size, length, own, count in zip(sizes, tokens, work, examples, strict=True)
    ]
    return {"chosen": chosen, "fewest_examples": FEWEST_EXAMPLES, "points": points}


def merge_curve(base: int, merges: Merges, text_bytes: int, cost: ModelCost) -> Json:
    """For a vocabulary of `base` tokens that grows by these merges."""
    frequent = sum(count >= FEWEST_EXAMPLES for count in merges.examples)
    sizes = candidate_sizes(base, base + len(merges), base)
    if frequent < _ROUND_TO * _STEPS_PER_DOUBLING:  # round sizes are too coarse for so few
        sizes = sorted({*sizes, base + frequent})
    counts = [size - base for size in sizes]
    examples = [float(np.median(merges.examples[max(0, n - _EXAMPLES_WINDOW) : n])) if n else None for n in counts]
    return choose_size(sizes, [merges.held_out_tokens[n] for n in counts], examples, text_bytes, cost)
