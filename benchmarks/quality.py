"""What each mode and method saves and loses, and what it takes. Scores are bits per byte, as source → result."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from questions import f1_lost
from runner import (
    GPT2,
    GRANITE,
    INSTRUCT,
    PYTHIA,
    SMOL,
    Bench,
    Benchmark,
    Case,
    Finished,
    Measured,
    main,
    read_documents,
    verdict,
)
from scoring import Scores, passages_of

from tokengraft.pipeline.evaluate.metrics import tokens_saved
from tokengraft.pipeline.evaluate.score import bigram_costs

_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_TOKENS = {GRANITE: 100_352, SMOL: 49_152}
_ADDED_TOKENS = 4096
_KEEP_ENGLISH = {"corpus.retain": "{bench}/corpora/en/train.jsonl"}
_NO_GRADIENT = {"train.tokens": 0}
_COST = ["CPU minutes", "Peak GB"]


def _extending(model: str, language: str, read_only: bool = False) -> Case:
    sized = {"tokenizer.mode": "extend", "tokenizer.vocab_size": _TOKENS[model] + _ADDED_TOKENS}
    return Case(model, language, sized | _KEEP_ENGLISH | ({"tokenizer.read_only": True} if read_only else {}))


def _pruning(size: int | str) -> Case:
    return Case(GRANITE, "de", {"tokenizer.mode": "prune", "tokenizer.vocab_size": size} | _KEEP_ENGLISH | _NO_GRADIENT)


def _adopting(model: str, language: str) -> Case:
    """A fixed tokenizer, so that a change to how tokengraft learns one does not move the target."""
    tokenizer = GPT2 if language == "en" else f"{{bench}}/tokenizers/{language}"
    return Case(model, language, {"tokenizer.mode": "adopt", "tokenizer.from": tokenizer})


def _initializing(method: str) -> Case:
    case = _adopting(SMOL, "de")
    parallel = {"corpus.parallel": "{bench}/corpora/ntrex.jsonl"} if method == "transtokenizer" else {}
    return replace(case, settings=case.settings | {"init.method": method} | parallel | _NO_GRADIENT)


def _change(measure: Callable[[Scores, Path], float], text: Path, *models: Scores, digits: int = 3) -> str:
    """Not every language has another domain."""
    return " → ".join(f"{measure(model, text):.{digits}f}" for model in models) if text.exists() else ""


def _cost(run: Finished) -> list[str]:
    cost = run.cost()
    return [f"{cost.cpu_seconds / 60:.1f}", f"{cost.peak_gb:.1f}"]


def _f1(bench: Bench, case: Case, source: Scores, result: Scores) -> list[str]:
    """Only a chat model is asked, and not every language has questions."""
    questions = bench.folder / f"tasks/questions-{case.language}.jsonl"
    if not (bench.asks_questions and source.vocabulary.is_chat and questions.exists()):
        return ["", ""]
    scores = [replace(model).f1(questions) for model in (source, result)]  # copies, so that each model is let go
    return [" → ".join(f"{mean(map(mean, own)):.3f}" for own in scores), "{:.3f} ± {:.3f}".format(*f1_lost(*scores))]


def _against_source(bench: Bench, case: Case, with_f1: bool = False) -> Measured:
    run, source, test = bench.run(case), Scores.of_source(bench, case), bench.text(case.language)
    result = source.of(run.model)
    f1 = _f1(bench, case, source, result) if with_f1 else []
    texts = test, bench.text(case.language, "other"), bench.text("en")
    cells = [
        f"{len(source.vocabulary):,} → {len(result.vocabulary):,}",
        f"{1 - source.bytes_per_token(test) / result.bytes_per_token(test):.1%}",
        *(_change(Scores.bits_per_byte, text, source, result) for text in texts),
        *(_change(measure, test, source, result, digits=2) for measure in (Scores.echo, Scores.answering)),
    ]
    return Measured([*cells, *f1, *_cost(run)], run.hardware)


def _plain(bench: Bench, case: Case) -> Measured:
    """By the run's own `eval` and `check`."""
    run, source = bench.run(case, "eval"), Scores.of_source(bench, case)
    metrics = run.read("eval/metrics.json")
    before, after = metrics["source"], metrics["trained"]
    cells = [
        f"{run.read('train/report.json')['budget']:,}",
        f"{tokens_saved(metrics):.1%}",
        f"{before['bits_per_byte']:.3f} → {after['bits_per_byte']:.3f}",
        *(f"{before[key]:.2f} → {after[key]:.2f}" for key in ("echo", "answering")),
        *_f1(bench, case, source, source.of(run.model)),
        verdict(run.check()),
    ]
    return Measured([*cells, *_cost(run)], run.hardware)


def _replaced(bench: Bench, case: Case) -> Measured:
    run, source, test = bench.run(case), Scores.of_source(bench, case), bench.text(case.language)
    initialized, trained = source.of(run.folder / "init"), source.of(run.model)
    bigrams = bigram_costs(trained.vocabulary, read_documents(bench.text(case.language, "train")), passages_of(test))
    cells = [
        _change(Scores.bytes_per_token, test, source, trained, digits=2),
        source.bits_per_byte(test),
        bigrams.bits_per_byte,
        initialized.bits_per_byte(test),
        trained.bits_per_byte(test),
        _change(Scores.bits_per_byte, bench.text(case.language, "other"), source, trained),
        _change(Scores.bits_per_byte, bench.text("en"), source, trained),
        _change(Scores.echo, test, source, trained, digits=2),
    ]
    return Measured([*cells, *_cost(run)], run.hardware)


def _method(bench: Bench, case: Case) -> Measured:
    run = bench.run(case, "init")
    score = Scores.of_source(bench, case).of(run.model).bits_per_byte(bench.text(case.language))
    cost = run.cost("align", "init")
    return Measured([score, round(cost.cpu_seconds), f"{cost.peak_gb:.1f}"], run.hardware)


def _encoder(bench: Bench, case: Case) -> Measured:
    """By `eval`, on the sentences of FLORES: a domain that the run did not learn from."""
    flores = bench.outputs / f"flores-{case.language}.jsonl"
    sentences = map(json.loads, (bench.folder / "corpora/flores.jsonl").read_bytes().splitlines())
    bench.outputs.mkdir(parents=True, exist_ok=True)
    flores.write_text("".join(json.dumps({"text": row[case.language]}) + "\n" for row in sentences))
    run = bench.run(replace(case, settings=case.settings | {"corpus.test": str(flores)}), "eval")
    source, initialized, trained = map(run.read("eval/metrics.json").get, ("source", "init", "trained"))
    cells = [
        f"{source['parameters'] / 1e6:.0f}M → {trained['parameters'] / 1e6:.0f}M",
        f"{source['bytes_per_token']:.2f} → {trained['bytes_per_token']:.2f}",
        initialized["agreement"]["cosine"],
        trained["agreement"]["cosine"],
    ]
    return Measured([*cells, *_cost(run)], run.hardware)


_AGAINST_SOURCE = ["Vocabulary", "Tokens saved", "Bits per byte", "Other domain", "English", "Echo", "Answering"]
_F1 = ["F1", "F1 lost"]
_REPLACED = ["Bytes per token", "Source", "Bigram table", "No gradient", "Trained", "Other domain", "English", "Echo"]
_METHODS = ["fitted", "retok", "vipi", "morphological", "tokenadapt", "focus", "tokalign", "transtokenizer"]
TABLES = {
    "plain": Benchmark(
        ["No setting", "Budget", "Tokens saved", "Bits per byte", "Echo", "Answering", *_F1, "`check`", *_COST],
        {
            "Granite on German": Case(GRANITE, "de", {}),
            "Granite on Japanese": Case(GRANITE, "ja", {}),
            "SmolLM2 on Ukrainian": Case(SMOL, "uk", {}),
            "SmolLM2-Instruct on Ukrainian": Case(INSTRUCT, "uk", {}),
        },
        _plain,
    ),
    "extend": Benchmark(
        ["`extend`", *_AGAINST_SOURCE, *_F1, *_COST],
        {
            "Granite on German": _extending(GRANITE, "de"),
            "Granite on German (read-only)": _extending(GRANITE, "de", read_only=True),
            "Granite on Japanese": _extending(GRANITE, "ja"),
            "Granite on Japanese (read-only)": _extending(GRANITE, "ja", read_only=True),
            "SmolLM2 on Ukrainian": _extending(SMOL, "uk"),
        },
        partial(_against_source, with_f1=True),
    ),
    "max-loss": Benchmark(
        ["`max_loss: 0.02`", *_AGAINST_SOURCE, *_COST],
        {
            "Granite on German": Case(GRANITE, "de", {"tokenizer.max_loss": 0.02}),
            "Granite on German, 32,768 tokens": Case(
                GRANITE, "de", {"tokenizer.max_loss": 0.02, "train.tokens": 32_768}
            ),
        },
        _against_source,
    ),
    "prune": Benchmark(
        ["`prune`", *_AGAINST_SOURCE, *_COST],
        {"Granite on German": _pruning(40_960), "Granite on German (auto)": _pruning("auto")},
        _against_source,
    ),
    "replace": Benchmark(
        ["A new tokenizer", *_REPLACED, *_COST],
        {
            "SmolLM2 on Python": _adopting(SMOL, "python"),
            "SmolLM2 on German": _adopting(SMOL, "de"),
            "SmolLM2 on Ukrainian": _adopting(SMOL, "uk"),
            "SmolLM2 on Hindi": _adopting(SMOL, "hi"),
            "SmolLM2 on English (GPT-2's)": _adopting(SMOL, "en"),
            "Pythia on German": _adopting(PYTHIA, "de"),
        },
        _replaced,
    ),
    "methods": Benchmark(
        ["SmolLM2 on German", "Bits per byte", "CPU seconds", "Peak GB"],
        {method: _initializing(method) for method in (*_METHODS, "mean", "random")},
        _method,
    ),
    "encoder": Benchmark(
        ["MiniLM on German", "Parameters", "Bytes per token", "Cosine, no gradient", "Cosine, trained", *_COST],
        {
            mode: Case(_ENCODER, "de", {"tokenizer.mode": mode, "tokenizer.vocab_size": 16_384, "eval.passages": "all"})
            for mode in ("prune", "replace")
        },
        _encoder,
    ),
}

if __name__ == "__main__":
    main(__doc__, TABLES)
