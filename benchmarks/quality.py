"""Bits per byte, time and memory of the defaults and of every method: the tables of docs/benchmarks.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner import NO_GRADIENT, PYTHIA, SMOL, Bench, main, print_table

COLUMNS = [(SMOL, "de"), (SMOL, "python"), (SMOL, "uk"), (SMOL, "hi"), (PYTHIA, "de")]
METHODS = [
    "fitted",
    "retok",
    "vipi",
    "morphological",
    "tokenadapt",
    "focus",
    "tokalign",
    "transtokenizer",
    "mean",
    "random",
]
BUDGET, STRETCH = 16384, 100_000
PLOT = Path(__file__).parent.parent / "docs/methods.png"
_LABEL_HEIGHT = 0.06
_MEASURES = ["bytes_per_token", "bits_per_byte", "echo", "context_gain"]


def defaults(bench: Bench) -> None:
    def rows() -> Iterator[list[Any]]:
        for model, language in COLUMNS:
            start, result = (bench.run(bench.adopting(model, language) | {"train.tokens": n}) for n in (0, BUDGET))
            other, costs = bench.text(language, "other"), {"init": start, "trained": result}
            for name in ("source", "bigram", "init", "trained"):
                scores = [result.metrics[name].get(measure, "") for measure in _MEASURES]
                cost = [round(costs[name].seconds), f"{costs[name].gigabytes:.1f}"] if name in costs else ["", ""]
                yield [model, language, name, *scores, bench.bits_per_byte(result, other, name), *cost]

    print_table(["model", "text", "", *_MEASURES, "other domain", "seconds", "GB"], rows())


def evidence(bench: Bench) -> None:
    """All that `eval` measures of the German run, with its control."""
    metrics = bench.run(bench.adopting(SMOL, "de") | {"eval.control": True, "eval.long_context": 2000}).metrics
    names = ["source", "init", "trained", "control", "bigram"]
    measures = [*_MEASURES, "bits_per_byte_interval", "name_recall", "name_unseen", "long_context", "speed"]
    rows = [[measure, *(metrics[name].get(measure, "") for name in names)] for measure in measures]
    rows.append(["retained", *(metrics[name]["retain"]["bits_per_byte"] for name in names)])
    print_table(["", *names], rows)


def methods(bench: Bench) -> None:
    points = {}

    def rows() -> Iterator[list[Any]]:
        for method in METHODS:
            settings = bench.adopting(SMOL, "de") | NO_GRADIENT | {"init.method": method}
            if method == "transtokenizer":
                settings["corpus.parallel"] = str(bench.folder / "corpora/ntrex.jsonl")
            result = bench.run(settings)
            points[method] = result.seconds, result.scores["bits_per_byte"]
            yield [method, result.scores["bits_per_byte"], f"{result.seconds:.1f}", f"{result.gigabytes:.1f}"]

    print_table(["method", "bits per byte", "seconds", "GB"], rows())
    del points["random"]  # far off the scale
    trained = bench.run(bench.adopting(SMOL, "de") | {"train.tokens": BUDGET})
    points["fitted, trained"] = trained.seconds, trained.scores["bits_per_byte"]
    _plot(points, trained.metrics["source"]["bits_per_byte"])


def _plot(points: dict[str, tuple[float, float]], source: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    labels: list[tuple[float, float]] = []
    for name, (seconds, score) in sorted(points.items(), key=lambda item: -item[1][1]):
        axes.scatter(seconds, score, color="tab:red" if name.startswith("fitted") else "tab:blue", s=22)
        # A label goes below those of nearby points.
        height = min([score, *(y - _LABEL_HEIGHT for x, y in labels if 1 / 2 < x / seconds < 2)])
        labels.append((seconds, height))
        line = {"arrowstyle": "-", "color": "lightgrey"}
        axes.annotate(name, (seconds, score), (seconds * 1.2, height), va="center", fontsize=8, arrowprops=line)
    axes.axhline(source, color="grey", linestyle="--")
    axes.text(0.02, source + 0.02, "the source, with its own tokenizer", transform=axes.get_yaxis_transform(), size=8)
    axes.set(xscale="log", xlabel="seconds", ylabel="bits per byte", title="SmolLM2-135M on German")
    axes.margins(x=0.28, y=0.08)
    figure.savefig(PLOT, dpi=110)


def adopt(bench: Bench) -> None:
    def row(method: str) -> list[Any]:
        result = bench.run(bench.adopting(SMOL, "en") | NO_GRADIENT | {"init.method": method})
        scores = (result.metrics[name]["bits_per_byte"] for name in ("source", "init"))
        return [method, *scores, round(result.seconds)]

    header = ["adopting GPT-2's tokenizer", "the source", "bits per byte", "seconds"]
    print_table(header, map(row, ("fitted", "omp", "retok")))


def tokalign(bench: Bench) -> None:
    """How its alignment and its score change with the amount of text."""

    def row(megabytes: float, assignment: str) -> list[Any]:
        settings = {"align.sample_mb": megabytes, "align.cooccurrence.assignment": assignment}
        result = bench.run(bench.adopting(SMOL, "de") | NO_GRADIENT | {"init.method": "tokalign"} | settings)
        report = bench.command("inspect", result.name, "align")["report"]["cooccurrence"]
        mapped = report["mapped_tokens"] / (report["mapped_tokens"] + report["unmapped_tokens"])
        return [f"{megabytes:g}", assignment, f"{mapped:.0%}", report["bleu_1"], result.scores["bits_per_byte"]]

    rows = (row(megabytes, assignment) for megabytes in (0.5, 2, 8) for assignment in ("nearest", "one_to_one"))
    print_table(["text, MB", "assignment", "new tokens mapped", "BLEU-1", "bits per byte"], rows)


def stretch(bench: Bench) -> None:
    def row(model: str, language: str) -> list[Any]:
        result = bench.run(bench.adopting(model, language) | {"train.tokens": STRETCH})
        return [model, language, *map(result.scores.get, _MEASURES), round(result.seconds)]

    print_table(["model", "text", *_MEASURES, "seconds"], (row(*column) for column in reversed(COLUMNS)))


if __name__ == "__main__":
    main(__doc__, defaults, evidence, methods, adopt, tokalign, stretch)
