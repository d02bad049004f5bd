"""Charts as inline SVG. Their colours are the page's CSS variables, so one drawing serves light and dark.

They hold no text of the user's, and their legends are HTML, which wraps on a phone.
"""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import count
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from tokengraft.pipeline.evaluate.metrics import MEASURES, Metrics
from tokengraft.pipeline.system.files import Json

Arguments = ParamSpec("Arguments")

_COLOURS = {name: f"#01020{i}" for i, name in enumerate(("muted", "line", "result", "source", "faint", "other"))}
_MUTED, _LINE, _RESULT, _SOURCE, _FAINT, _OTHER = _COLOURS.values()
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tokengraft",
    "font.size": 10.5,
    "text.color": _MUTED,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _LINE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": _LINE,
    "xtick.color": _LINE,
    "xtick.labelcolor": _MUTED,
    "ytick.left": False,
    "ytick.labelcolor": _MUTED,
}
_MOST_POINTS = 200
_LABEL_SHARE = 0.055
_drawn = count()


@dataclass(frozen=True)
class Chart:
    svg: Markup
    legend: list[tuple[str, str, str]]
    """Each entry's shape, CSS colour variable and words."""


def _chart(draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, Chart]:
    @wraps(draw)
    def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Chart:
        with matplotlib.style.context(["default", _STYLE]):
            figure, file = Figure((4.8, 3.0)), io.StringIO()
            axes = figure.add_axes((0.135, 0.16, 0.83, 0.81))
            draw(axes, *arguments, **options)
            figure.savefig(file, format="svg", transparent=True)
        return Chart(_inline(file.getvalue()), list(map(_legend_entry, axes.get_legend_handles_labels()[0])))

    return drawn


@_chart
def training_chart(axes: Axes, losses: Json, control: Json, metrics: Metrics, kept_step: int) -> None:
    tokens, scores = _validation(losses)
    if len(steps := np.array(losses["training_bits_per_byte"])):
        groups = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
        ends = [min(tokens[-1], (group[-1] + 1) * losses["tokens_per_step"]) for group in groups]
        axes.plot(ends, [steps[group].mean() for group in groups], color=_FAINT, lw=1, label="training batches")
    axes.plot(tokens, scores, "o-", color=_RESULT, lw=2, ms=4, label="validation")
    if control:
        axes.plot(*_validation(control), "o-", color=_SOURCE, lw=1.5, ms=3, label="control, validation")
    if metrics:
        kept = next((point["tokens"] for point in losses["validation"] if point["step"] == kept_step), tokens[-1])
        tested = [metrics[name]["bits_per_byte"] for name in ("init", "trained")]
        axes.plot([0, kept], tested, "o", color=_OTHER, ms=7, label="test")
        axes.axhline(metrics["source"]["bits_per_byte"], color=_SOURCE, ls="--", label="source, test")
        if not metrics["source"].get("masked"):
            axes.axhline(metrics["bigram"]["bits_per_byte"], color=_MUTED, ls=":", label="bigrams, test")
    _count_along(axes, "tokens trained on")
    axes.set_ylabel("cross-entropy, in bits per byte")


@_chart
def distillation_chart(axes: Axes, losses: Json, label: str) -> None:
    points = [(point["tokens"], point["divergence"]) for point in losses["validation"]]
    axes.plot(*zip(*points, strict=True), "o-", color=_RESULT, lw=2, ms=4, label="validation")
    _count_along(axes, "tokens trained on")
    axes.set(ylabel=label, ylim=(0, None))


@_chart
def compression_chart(axes: Axes, curve: Json) -> None:
    sizes, rates = zip(*curve["points"], strict=True)
    axes.plot(sizes, rates, color=_RESULT, lw=2, label="new tokenizer")
    axes.plot([curve["chosen"]], [np.interp(curve["chosen"], sizes, rates)], "o", color=_OTHER, ms=7, label="this run")
    if curve["source"]:
        axes.axhline(curve["source"], color=_SOURCE, ls="--", label="source")
    _count_along(axes, "vocabulary size")
    axes.set_ylabel("bytes per token")


@_chart
def merge_cost_chart(axes: Axes, trade: Json, measured: tuple[float, float] | None) -> None:
    """`measured` is the tokens saved and the loss on test text."""
    saved, losses = ([point[key] for point in trade["points"]] for key in ("saved", "loss"))
    axes.plot(saved, losses, color=_RESULT, lw=2, label="expected")
    axes.plot([trade["chosen"]["saved"]], [trade["chosen"]["loss"]], "o", color=_RESULT, ms=7, label="this vocabulary")
    if measured:
        axes.plot(*([value] for value in measured), "o", color=_OTHER, ms=7, label="measured on test text")
    if trade["max_loss"] is not None:
        axes.axhline(trade["max_loss"], color=_SOURCE, ls="--", label="the most allowed")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=MEASURES["tokens_saved"].title, ylabel=MEASURES["quality_lost"].title)


@_chart
def speed_chart(axes: Axes, trade: Json) -> None:
    points, chosen = sorted(trade["points"], key=lambda point: point["speed"]), trade["chosen"]
    losses = [point["loss"] for point in points]
    axes.plot(losses, [point["speed"] for point in points], color=_RESULT, lw=2, label="reading and writing")
    for key, label, style in (("prefill", "reading", ":"), ("decode", "writing", "-.")):
        axes.plot(losses, [point[key] for point in points], color=_OTHER, ls=style, label=label)
    axes.plot([chosen["loss"]], [chosen["speed"]], "o", color=_RESULT, ms=7, label="this vocabulary")
    axes.axvline(trade["max_loss"], color=_SOURCE, ls="--", label="the most allowed")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter("{x:.2f}×")
    axes.set(xlabel=MEASURES["quality_lost"].title, ylabel="bytes a second")


@_chart
def frequency_chart(axes: Axes, bands: list[Json], is_trained: bool) -> None:
    places = np.arange(len(bands))
    if is_trained:
        axes.bar(places - 0.19, [band["init"] for band in bands], 0.36, color=_FAINT, label="before training")
    shift, label = (0.19, "after training") if is_trained else (0, "the new model")
    axes.bar(places + shift, [band["trained"] for band in bands], 0.36, color=_RESULT, label=label)
    axes.set_xticks(places, [band["name"] for band in bands])
    axes.set(xlabel="times in the training sample", ylabel="bits per byte", xlim=(-0.7, len(bands) - 0.3))


@_chart
def trade_off_chart(axes: Axes, rows: list[Json]) -> None:
    """Runs that were scored on the same text."""
    for name, colour, prefix in (("source", _SOURCE, "source_"), ("run, by its number", _RESULT, "")):
        points = [(row["scores"][f"{prefix}bytes_per_token"], row["scores"][f"{prefix}bits_per_byte"]) for row in rows]
        axes.plot(*zip(*points, strict=True), "o", color=colour, ms=7, label=name)
    axes.margins(0.18, 0.08)
    _number(axes, {row["number"]: point for row, point in zip(rows, points, strict=True)})
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set(xlabel="bytes per token", ylabel="bits per byte")


@_chart
def curves_chart(axes: Axes, curves: dict[int, Json]) -> None:
    """Each run's validation curve, by its number."""
    ends = {}
    for i, (number, losses) in enumerate(curves.items()):
        tokens, scores = _validation(losses)
        axes.plot(tokens, scores, "o-", color=_OTHER if i else _RESULT, lw=1.5, ms=3)
        ends[number] = tokens[-1], scores[-1]
    axes.set_xlim(right=1.2 * axes.get_xlim()[1])
    _number(axes, ends)
    _count_along(axes, "tokens trained on")
    axes.set_ylabel("bits per byte")


def _legend_entry(artist: Any) -> tuple[str, str, str]:
    if hasattr(artist, "patches"):
        shape, colour = "bar", matplotlib.colors.to_hex(artist.patches[0].get_facecolor())
    else:
        shape = {"-": "solid", "--": "dashed", ":": "dotted"}.get(artist.get_linestyle(), "point")
        colour = artist.get_color()
    return shape, next(name for name, code in _COLOURS.items() if code == colour), artist.get_label()


def _inline(svg: str) -> Markup:
    svg = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<svg[^>]*(viewBox="[^"]*")[^>]*>', r'<svg \1 aria-hidden="true">', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r'font-family: [^;"]*;?', "", svg)
    svg = re.sub(r'( id="|href="#|url\(#)', rf"\1c{next(_drawn)}", svg)  # ids are the whole page's
    for name, code in _COLOURS.items():
        svg = svg.replace(code, f"var(--{name})")
    return Markup(svg)


def _count_along(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(label)


def _number(axes: Axes, points: dict[int, tuple[float, float]]) -> None:
    """Points too close for a label each share one."""
    near = _LABEL_SHARE * np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    labels: dict[tuple[float, float], list[str]] = {}
    for number, point in points.items():
        place = next((other for other in labels if (np.abs(np.subtract(other, point)) < near).all()), point)
        labels.setdefault(place, []).append(str(number))
    for place, numbers in labels.items():
        label = ", ".join(numbers) if len(numbers) <= 3 else f"{numbers[0]}, {numbers[1]}, …"
        axes.annotate(label, place, (7, -3.5), textcoords="offset points")


def _validation(losses: Json) -> tuple[list[float], list[float]]:
    return [p["tokens"] for p in losses["validation"]], [p["bits_per_byte"] for p in losses["validation"]]
