"""t5-small as a translator from English: pruned to German, and given Ukrainian. Scores are chrF on FLORES-200."""

from dataclasses import replace

from runner import Bench, Benchmark, Case, Finished, Json, Measured, main

_T5 = "google-t5/t5-small"
_SENTENCES_PER_PASSAGE = 8
_PRUNED_PASSAGES, _ADDED_PASSAGES = 12, 6
# Without these, the evenly spaced sample holds none of the sentences on which two of the constants were chosen.
_SKIPPED = 10
_PAIRS = {
    "corpus.parallel": "{bench}/corpora/ntrex.jsonl",
    "translation.test": "{bench}/corpora/flores.jsonl",
    "corpus.train": [],
    "corpus.test": [],
}


def _pruning(tokens: int) -> Case:
    texts = {f"corpus.languages.{name}": f"{{bench}}/corpora/{name}/train.jsonl" for name in ("de", "en")}
    sized = {"tokenizer.mode": "prune", "tokenizer.vocab_size": 14_336, "train.tokens": tokens}
    return Case(_T5, "de", _PAIRS | texts | sized | {"eval.passages": _PRUNED_PASSAGES})


def _adding(method: str) -> Case:
    """As the recipe `add-language`, on a budget that one core affords."""
    recipe = {"translation.like": "de", "corpus.retain_share": 0.25, "init.method": method}
    budget = {"train.tokens": 16_384, "corpus.generated_tokens": 4096, "eval.passages": _ADDED_PASSAGES}
    return Case(_T5, "uk", _PAIRS | recipe | budget)


def _chrf(metrics: Json, direction: str) -> str:
    return " → ".join(f"{metrics[name]['directions'][direction]['chrf']:.1f}" for name in ("source", "trained"))


def _finished(bench: Bench, case: Case) -> tuple[Finished, Json, list[str | int]]:
    run = bench.run(case, until="eval")
    size = _SENTENCES_PER_PASSAGE * case.settings["eval.passages"]
    return run, run.read("eval/metrics.json"), [size, f"{run.cost().cpu_seconds / 60:.1f}"]


def _pruned(bench: Bench, case: Case) -> Measured:
    run, metrics, last = _finished(bench, case)
    fewer = 1 - metrics["trained"]["parameters"] / metrics["source"]["parameters"]
    tokens = run.read("tokenizer/report.json")["target"]["vocab_size"]
    return Measured([tokens, f"{fewer:.1%}", _chrf(metrics, "en → de"), *last], run.hardware)


def _added(bench: Bench, case: Case) -> Measured:
    bench.outputs.mkdir(parents=True, exist_ok=True)
    rows = (bench.folder / "corpora/flores.jsonl").read_bytes().splitlines(keepends=True)
    (fresh := bench.outputs / "flores-fresh.jsonl").write_bytes(b"".join(rows[_SKIPPED:]))
    run, metrics, last = _finished(bench, replace(case, settings=case.settings | {"translation.test": str(fresh)}))
    unknown = " → ".join(f"{metrics[name]['unknown']['uk']['unknown_share']:.2%}" for name in ("source", "trained"))
    chance = f"{metrics['source']['directions']['en → uk']['chance_chrf']:.1f}"
    new = [metrics["trained"]["bits_per_byte"], _chrf(metrics, "en → uk"), chance]
    return Measured([unknown, *new, _chrf(metrics, "en → de"), *last], run.hardware)


_LAST = ["Sentences", "CPU minutes"]
TABLES = {
    "translator-prune": Benchmark(
        ["t5-small, pruned", "Tokens", "Fewer parameters", "chrF, en → de", *_LAST],
        {"No training": _pruning(0), "Trained": _pruning(16_384)},
        _pruned,
    ),
    "translator-language": Benchmark(
        [
            "t5-small, given Ukrainian",
            "Unknown",
            "Bits per byte",
            "chrF, en → uk",
            "By chance",
            "chrF, en → de",
            *_LAST,
        ],
        {method: _adding(method) for method in ("fitted", "mean")},
        _added,
    ),
}

if __name__ == "__main__":
    main(__doc__, TABLES)
