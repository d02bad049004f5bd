"""Extending a model that knows the language: what is saved, what is lost, and what it takes."""

import json
from typing import Any

from runner import GRANITE, PYTHIA, SMOL, Bench, Json, main, print_table

_NEW_TOKENS = 4096
_SIZES = {GRANITE: 100352, SMOL: 49152, PYTHIA: 50277}
_HEADER = ["", "bytes per token", "bits per byte", "echo", "other domain", "English", "seconds", "GB"]


def _extending(bench: Bench, model: str, language: str) -> Json:
    sized = {"tokenizer.mode": "extend", "tokenizer.vocab_size": _SIZES[model] + _NEW_TOKENS}
    return bench.learning(model, language) | sized | {"corpus.retain_share": 0.2}


def _table(bench: Bench, model: str, language: str, cases: dict[str, Json]) -> None:
    def row(title: str, settings: Json | None) -> list[Any]:
        result = None if settings is None else bench.run(_extending(bench, model, language) | settings)
        folder, newline = result.model if result else model, model == GRANITE
        own = bench.referee(folder, bench.text(language), quick=False, newline=newline)
        texts = bench.text(language, "other"), bench.text("en")
        others = [
            bench.referee(folder, text, newline=newline)["bits_per_byte"] if text.exists() else "" for text in texts
        ]
        costs = [round(result.seconds), f"{result.gigabytes:.1f}"] if result else ["", ""]
        return [title, own["bytes_per_token"], own["bits_per_byte"], own["echo"], *others, *costs]

    print(f"\n{model}, {language}")
    print_table(_HEADER, (row(*case) for case in ({"the source": None} | cases).items()))


def german(bench: Bench) -> None:
    cases: dict[str, Json] = {
        "no gradient": {"train.tokens": 0},
        "trained": {},
        "max_loss 0.02": {"tokenizer.max_loss": 0.02},
        "tied": {"init.untie": False},
    }
    _table(bench, GRANITE, "de", cases)


def japanese(bench: Bench) -> None:
    _table(bench, GRANITE, "ja", {"trained": {}})


def small(bench: Bench) -> None:
    for language in ("de", "uk"):
        _table(bench, SMOL, language, {"no gradient": {"train.tokens": 0}, "trained": {}})
    _table(bench, PYTHIA, "python", {"supertokens": {"tokenizer.supertokens": True}})


def precision(bench: Bench) -> None:
    _table(bench, SMOL, "de", {name: {"precision": name} for name in ("bf16", "fp32")})


def control(bench: Bench) -> None:
    def row(language: str) -> list[Any]:
        name = bench.run(_extending(bench, GRANITE, language) | {"eval.control": True}, "eval").name
        metrics = json.loads((bench.outputs / "runs" / name / "eval/metrics.json").read_text())
        return [language, *(metrics[model]["bits_per_byte"] for model in ("source", "control", "trained"))]

    print_table([GRANITE, "source", "control", "trained"], map(row, ("de", "ja")))


if __name__ == "__main__":
    main(__doc__, {part.__name__: part for part in (german, japanese, small, precision, control)})
