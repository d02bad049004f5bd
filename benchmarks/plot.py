"""The plot of loss against budget: for each model that has figures, against tokens and against CPU time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

OURS, MEAN, SOURCE = "tokengraft", "mean initialization", "source"
_STYLES = {
    OURS: {"label": OURS, "color": "#0072b2", "marker": "o", "linewidth": 2.2},
    MEAN: {"label": "mean initialization, ordinary training", "color": "#d55e00", "marker": "s"},
    SOURCE: {"label": "source, ordinary training", "color": "#666666", "marker": "^"},
}
_TITLES = {"SmolLM2": "SmolLM2-135M on Ukrainian", "Granite": "granite-4.0-350m on German"}

Point = tuple[int, float, float]
"""Tokens, CPU minutes and bits per byte."""


def draw_budget(rows: Iterable[Sequence[str]], path: Path) -> Figure:
    """`rows` are the cells of the table `budget`, of which any may be missing."""
    models: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for name, score, seconds, *_ in rows:
        model, series, tokens = name.removesuffix(" tokens").split(", ")
        tokens, seconds = (int(count.replace(",", "")) for count in (tokens, seconds))
        models[model][series].append((tokens, seconds / 60, float(score)))
    figure = Figure(figsize=(9, 0.5 + 3 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), 2, sharey="row", squeeze=False)
    for (model, series), (by_tokens, by_time) in zip(models.items(), grid, strict=True):
        _draw(by_tokens, series, 0)
        _draw(by_time, series, 1)
        budgets = sorted({tokens for points in series.values() for tokens, *_ in points if tokens})
        by_tokens.set_xticks(budgets, [f"{tokens:,}" for tokens in budgets])
        by_tokens.set(xlabel="Training tokens", ylabel="Bits per byte (lower is better)")
        by_tokens.set_title(_TITLES.get(model, model), loc="left", fontweight="bold")
        by_time.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        by_time.xaxis.set_major_formatter("{x:g}")
        by_time.set_xlabel("CPU minutes, with initialization and teacher")
    lines = {line.get_label(): line for axes in grid[:, 0] for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False, fontsize=9)
    figure.savefig(path, dpi=130, metadata={"Software": None})
    return figure


def _draw(axes: Axes, series: dict[str, list[Point]], x: int) -> None:
    for name, points in series.items():
        if trained := sorted(point for point in points if point[0]):
            axes.plot([point[x] for point in trained], [point[2] for point in trained], **_STYLES[name])
    for score in (score for tokens, _, score in series.get(SOURCE, ()) if not tokens):
        axes.axhline(score, color="#666666", linestyle=":", label="source")
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
