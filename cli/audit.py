"""`tokengraft audit`: is a transplant worth it?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.terminal import print_json, print_table, say
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json

_SCRIPTS_SHOWN = 6
_EXAMPLES_SHOWN = 5
_LONGEST_EXAMPLE = 24
_TRADE_POINTS_SHOWN = 10
_PAIRS_SHOWN = 15
_LONGEST_BAR = 40


def audit(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub ids or folders, shown side by side.")],
    corpus: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Your text: a file, folder or glob, or LANGUAGE=PATH. May be repeated."),
    ] = None,
    column: Annotated[list[str] | None, typer.Option(help="A column of --corpus with text. May be repeated.")] = None,
    parallel: Annotated[
        str | None, typer.Option(metavar="PATH", help="Translations, a column for each language, for token premiums.")
    ] = None,
    language: Annotated[
        list[str] | None, typer.Option(help="A column of --parallel; the first is the reference. May be repeated.")
    ] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Read the embeddings for under-trained tokens.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Also prompt the model to repeat those tokens.")] = False,
    price: Annotated[bool, typer.Option("--price", help="Run the model, to draw what extend would cost it.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    outputs: Annotated[Path | None, typer.Option(help="Accepted as by every command; audit writes nothing.")] = None,
) -> None:
    """Measure how well tokenizers fit your text, and say whether a transplant is worth it."""
    from tokengraft.pipeline.audit.report import (
        audit_model,
        interleaved,
        measured_bytes,
        read_corpus,
        read_languages,
        read_parallel,
    )
    from tokengraft.pipeline.hub.repository import fetch, pin_model

    if language and not parallel:
        raise InputError("--language names columns of --parallel; give that too, or measure one text with --corpus.")
    if price and not corpus:
        raise InputError("--price needs your text; give it as --corpus.")
    languages = read_languages(corpus or (), column)
    texts = interleaved(languages) or (read_corpus(corpus, column) if corpus else [])
    translations = read_parallel(parallel, language or ()) if parallel else {}
    pins = {model: pin_model(model, "MODEL") for model in models}
    for model, pin in pins.items():
        if (weights or verify or price) and not pin.has_weights:
            raise InputError(f"{model} has no safetensors weights; audit it without --weights, --verify and --price.")
    reports = {}
    for model, pin in pins.items():
        folder = fetch(pin, "weights" if verify or price else "embeddings" if weights else "tokenizer")
        reports[model] = audit_model(folder, texts, translations, weights, verify, price, languages)
    if as_json:
        print_json({"corpus_bytes": measured_bytes(texts), "models": reports})
        return
    scripts = list(dict.fromkeys(s for report in reports.values() for s in list(report["scripts"])[:_SCRIPTS_SHOWN]))
    columns = [_figures(report, scripts) for report in reports.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [(label, *(column.get(label, "-") for column in columns)) for label in labels]
    print_table(("", *reports), rows, right=range(1, len(reports) + 1))
    for line in _findings(reports):
        say(line)


def _findings(reports: dict[str, Json]) -> Iterator[str]:
    for model, report in reports.items():
        yield from ("", model)
        for name in ("unreachable", "under_trained"):
            if examples := report.get(name, {}).get("examples"):
                shown = ", ".join(repr(token[:_LONGEST_EXAMPLE]) for token in examples[:_EXAMPLES_SHOWN])
                yield f"  Some {name.replace('_', '-')} tokens: {shown}"
        if not report["writes_any_text"]:
            yield "  Some characters cannot be written in this vocabulary, and are lost."
        yield f"  {report['recommendation']['text']}"
        if report.get("prices"):
            yield from _trade_curve(report["prices"], report["vocab_size"])
        elif report["recommendation"]["mode"] == "extend":
            yield "  A run also weighs what merges cost a causal model, and may save less; --price does so too."


def _trade_curve(points: list[Json], vocab_size: int) -> Iterator[str]:
    highest = max(point["loss"] for point in points)
    yield "  new tokens  tokens saved  expected rise in bits per byte"
    for point in points[:: -(len(points) // _TRADE_POINTS_SHOWN + 1)][::-1]:
        bar = "#" * round(_LONGEST_BAR * point["loss"] / highest) if highest > 0 else ""
        yield f"  {point['vocab_size'] - vocab_size:10,}  {point['saved']:12.1%}  {point['loss']:6.1%} {bar}".rstrip()


def _figures(report: Json, scripts: list[str]) -> dict[str, str]:
    figures = {
        "family": report["family"],
        "tokens": f"{report['vocab_size']:,}",
        **{f"  script: {script}": f"{report['scripts'].get(script, 0):,}" for script in scripts},
        "  unreachable": f"{report['unreachable']['count']:,}",
        "  partial UTF-8": f"{report['partial_utf8']['count']:,}",
    }
    if flagged := report.get("under_trained"):
        figures["  under-trained"] = f"{flagged['count']:,}"
        if "verified" in flagged:
            figures["    verified by prompting"] = f"{flagged['verified']['count']} of {flagged['prompted']}"
    figures["missing bytes"] = str(len(report["missing_bytes"]))
    if fit := report.get("corpus"):
        figures["bytes per token"] = f"{fit['bytes_per_token']:.2f}"
        figures["read as unknown"] = f"{fit['unknown']:.1%}"
        if fit["fertility"] is not None:
            figures |= {"tokens per word": f"{fit['fertility']:.2f}", "whole words": f"{fit['whole_words']:.0%}"}
        figures["Rényi efficiency"] = f"{fit['renyi_efficiency']:.2f}"
        figures["vocabulary used"] = f"{fit['vocabulary_used']:.0%}"
        figures["documents changed"] = f"{fit['lossy_documents']:,}"
        figures |= {f"tokens saved by {mode}": f"{trial['saving']:.0%}" for mode, trial in report["trials"].items()}
    for name, own in report.get("allocation", {}).items():
        figures[f"characters per token: {name}"] = f"{own['characters_per_token']:.2f}"
    figures |= {
        f"average rank: {name}": f"{own['average_rank']:,.0f}" for name, own in report.get("allocation", {}).items()
    }
    for pair in sorted(report.get("overlap", []), key=lambda pair: pair["divergence"])[:_PAIRS_SHOWN]:
        figures[f"divergence: {', '.join(pair['languages'])}"] = f"{pair['divergence']:.2f}"
    return figures | {f"premium: {name}": f"{premium:.2f}" for name, premium in report.get("premiums", {}).items()}
