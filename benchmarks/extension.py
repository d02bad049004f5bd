"""Extending a model's vocabulary, and replacing it for comparison: what is saved, what is lost, and what it takes."""

from collections.abc import Iterator
from typing import Any

from runner import GRANITE, NO_GRADIENT, PYTHIA, SIZES, SMOL, Bench, Json, Result, main, print_table

_NEW_TOKENS = 4096
_HEADER = ["", "bytes per token", "bits per byte", "echo", "other domain", "English", "seconds", "GB"]


def _extending(bench: Bench, model: str, language: str) -> Json:
    sized = {"tokenizer.mode": "extend", "tokenizer.vocab_size": SIZES[model] + _NEW_TOKENS}
    return bench.learning(model, language) | sized | {"corpus.retain_share": 0.2}


def _replacing(size: int) -> Json:
    return {"tokenizer.mode": "replace", "tokenizer.vocab_size": size, "corpus.retain_share": 0.1}


def _table(bench: Bench, model: str, language: str, cases: dict[str, Json]) -> None:
    def scores(result: Result, name: str) -> list[Any]:
        own = [result.metrics[name][measure] for measure in ("bytes_per_token", "bits_per_byte", "echo")]
        others = bench.text(language, "other"), bench.text("en")
        return [*own, *(bench.bits_per_byte(result, text, name) for text in others)]

    def rows() -> Iterator[list[Any]]:
        for number, (title, settings) in enumerate(cases.items()):
            result = bench.run(_extending(bench, model, language) | settings)
            if number == 0:
                start = result.metrics["source"]["start"]
                yield [f"the source, read after `{start}`", *scores(result, "source"), "", ""]
            yield [title, *scores(result, "trained"), round(result.seconds), f"{result.gigabytes:.1f}"]

    print(f"\n{model}, {language}")
    print_table(_HEADER, rows())


def german(bench: Bench) -> None:
    cases: dict[str, Json] = {
        "no gradient": NO_GRADIENT,
        "trained": {},
        "max_loss 0.02": {"tokenizer.max_loss": 0.02},
        "tied": {"init.untie": False},
    }
    _table(bench, GRANITE, "de", cases)


def japanese(bench: Bench) -> None:
    _table(bench, GRANITE, "ja", {"trained": {}})


def small(bench: Bench) -> None:
    cases: dict[str, Json] = {"no gradient": NO_GRADIENT, "trained": {}}
    _table(bench, SMOL, "de", cases)
    _table(bench, SMOL, "uk", cases | {"`replace`, trained": _replacing(8192)})


def supertokens(bench: Bench) -> None:
    cases = {"`extend` with supertokens, trained": {"tokenizer.supertokens": True}}
    for method in (False, "superbpe", "chunks"):
        title = f"`replace`, {method or 'no supertokens'}, no gradient"
        cases[title] = _replacing(16384) | NO_GRADIENT | {"tokenizer.supertokens": method}
    _table(bench, PYTHIA, "python", cases)


def precision(bench: Bench) -> None:
    _table(bench, SMOL, "de", {name: {"precision": name} for name in ("bf16", "fp32")})


def control(bench: Bench) -> None:
    def row(language: str) -> list[Any]:
        metrics = bench.run(_extending(bench, GRANITE, language) | {"eval.control": True}).metrics
        return [language, *(metrics[model]["bits_per_byte"] for model in ("source", "control", "trained"))]

    print_table([GRANITE, "source", "control", "trained"], map(row, ("de", "ja")))


if __name__ == "__main__":
    main(__doc__, german, japanese, small, supertokens, precision, control)
