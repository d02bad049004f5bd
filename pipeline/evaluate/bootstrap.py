"""Figures with their central 95% over resampled inputs."""

from collections.abc import Callable, Sequence

import numpy as np

from tokengraft.pipeline.system.json_files import Json

_BATCHES, _RESAMPLES_PER_BATCH = 10, 100


def summary(name: str, sums: Sequence[float] | np.ndarray, counts: Sequence[float] | np.ndarray) -> Json:
    """Of a ratio, from each input's sum and what that is a sum over."""
    top, bottom = np.asarray(sums, float), np.asarray(counts, float)
    return estimate(name, lambda picks: top[picks].sum(1) / bottom[picks].sum(1).clip(min=1e-12), len(top))


def estimate(name: str, figures: Callable[[np.ndarray], np.ndarray], count: int) -> Json:
    """`figures` gives one for each row of inputs' numbers."""
    draw, interval = np.random.default_rng(0), None
    if count > 1:
        resampled = [figures(draw.integers(count, size=(_RESAMPLES_PER_BATCH, count))) for _ in range(_BATCHES)]
        interval = np.quantile(resampled, [0.025, 0.975]).round(4).tolist()
    return {name: round(float(figures(np.arange(count)[None])[0]), 4), f"{name}_interval": interval}
