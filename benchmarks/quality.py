"""Bits per byte, time and memory of the defaults and of every method: the tables of docs/benchmarks.md."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner import PYTHIA, SMOL, Bench, Json, main, print_table
from transformers import AutoTokenizer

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
NO_GRADIENT = {"train.tokens": 0}


def defaults(bench: Bench) -> None:
    def rows() -> Iterator[list[Any]]:
        for model, language in COLUMNS:
            for tokens in (0, BUDGET):
                result = bench.run(bench.adopting(model, language) | {"train.tokens": tokens})
                score = bench.referee(result.model, bench.text(language), quick=not (tokens and language == "de"))
                other = bench.text(language, "other")
                elsewhere = (
                    bench.referee(result.model, other)["bits_per_byte"]
                    if tokens and other.exists() and model == SMOL
                    else ""
                )
                figures = [score["bits_per_byte"], elsewhere, score.get("echo", ""), score.get("context_gain", "")]
                yield [model, language, tokens, *figures, round(result.seconds), f"{result.gigabytes:.1f}"]

    print_table(
        ["model", "text", "tokens", "bits per byte", "other domain", "echo", "context gain", "seconds", "GB"], rows()
    )


def _sketch_seconds(bench: Bench, model: str, language: str, tokens: int) -> int:
    """The reference script that the time limits are multiples of, on this machine."""

    def measure() -> Json:
        script = bench.folder.parent / "reference/fitted_sketch.py"
        with tempfile.TemporaryDirectory() as tokenizer, tempfile.TemporaryDirectory() as out:
            AutoTokenizer.from_pretrained(bench.tokenizer(language)).save_pretrained(tokenizer)  # it wants a folder
            arguments = [model, tokenizer, bench.text(language, "train"), out]
            line = [sys.executable, script, *arguments, f"--steps={tokens // 256}"]
            return {"seconds": int(subprocess.run(line, capture_output=True, check=True).stdout.split()[-2])}

    return bench.remembered(["sketch", model, language, tokens], measure)["seconds"]


def sketch(bench: Bench) -> None:
    def row(model: str, tokens: int) -> list[Any]:
        theirs = _sketch_seconds(bench, model, "de", tokens)
        ours = bench.run(bench.adopting(model, "de") | {"train.tokens": tokens}).seconds
        return [model, tokens, theirs, round(ours), f"{ours / theirs:.2f}"]

    print_table(
        ["model", "tokens", "sketch, seconds", "ours", "ratio"],
        (row(m, n) for m in (SMOL, PYTHIA) for n in (0, BUDGET)),
    )


def evidence(bench: Bench) -> None:
    """The product's own evaluation of the German run, with its control, beside the referee's."""
    result = bench.run(
        bench.adopting(SMOL, "de") | {"eval.control": True, "eval.long_context": 2000, "eval.samples": 0}, "eval"
    )
    metrics = json.loads((bench.outputs / "runs" / result.name / "eval/metrics.json").read_text())
    names = ["source", "init", "trained", "control", "bigram"]
    measures = [
        "bits_per_byte",
        "bits_per_byte_interval",
        "echo",
        "context_gain",
        "name_recall",
        "name_unseen",
        "long_context",
        "speed",
    ]
    rows = [[measure, *(metrics[name].get(measure, "") for name in names)] for measure in measures]
    rows.append(["retained", *(metrics[name]["retain"]["bits_per_byte"] for name in names)])
    print_table(["", *names], rows)
    theirs = bench.referee(result.model, bench.text("de"))["bits_per_byte"]
    print(f"\nReferee {theirs}, ours {metrics['trained']['bits_per_byte']}")


def methods(bench: Bench) -> None:
    points = {}

    def rows() -> Iterator[list[Any]]:
        for method in METHODS:
            settings = (
                bench.adopting(SMOL, "de") | NO_GRADIENT | ({"init.method": method} if method != "fitted" else {})
            )
            if method == "transtokenizer":
                settings["corpus.parallel"] = str(bench.folder / "corpora/ntrex.jsonl")
            result = bench.run(settings)
            points[method] = result.seconds, bench.referee(result.model, bench.text("de"))["bits_per_byte"]
            yield [method, points[method][1], f"{result.seconds:.1f}", f"{result.gigabytes:.1f}"]

    print_table(["method", "bits per byte", "seconds", "GB"], rows())
    del points["random"]  # far off the scale
    trained = bench.run(bench.adopting(SMOL, "de") | {"train.tokens": BUDGET})
    points["fitted, trained"] = trained.seconds, bench.referee(trained.model, bench.text("de"))["bits_per_byte"]
    _plot(points, bench.referee(SMOL, bench.text("de"))["bits_per_byte"])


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
    def row(title: str, settings: Json) -> list[Any]:
        result = bench.run(bench.adopting(SMOL, "en") | NO_GRADIENT | settings)
        return [title, bench.referee(result.model, bench.text("en"))["bits_per_byte"], round(result.seconds)]

    cases = {"fitted": {}, "omp": {"init.method": "omp"}, "retok": {"init.method": "retok"}}
    print_table(["adopting GPT-2's tokenizer", "bits per byte", "seconds"], (row(*case) for case in cases.items()))
    print(f"\nThe sketch: {_sketch_seconds(bench, SMOL, 'en', 0)} seconds")


def stretch(bench: Bench) -> None:
    def row(model: str, language: str) -> list[Any]:
        result = bench.run(bench.adopting(model, language) | {"train.tokens": STRETCH})
        score = bench.referee(result.model, bench.text(language), quick=False)
        return [model, language, score["bits_per_byte"], score["echo"], score["context_gain"], round(result.seconds)]

    print_table(
        ["model", "text", "bits per byte", "echo", "context gain", "seconds"], (row(*one) for one in reversed(COLUMNS))
    )


if __name__ == "__main__":
    main(__doc__, {part.__name__: part for part in (defaults, sketch, evidence, methods, adopt, stretch)})
