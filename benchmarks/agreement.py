"""How nearly task models answer as before, on FLORES: a domain that no run learned from."""

import json
from pathlib import Path
from typing import Any

from runner import Bench, Json, main, print_table

from tokengraft.pipeline.evaluate.measures import TITLES, headline

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER, SPANS = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"
RERANKER, SEQ2SEQ = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-small"
_HEADER = ["model", "change", "measure", "no gradient", "trained", "95% interval", "bytes per token", "parameters"]


def _flores(bench: Bench, language: str) -> str:
    rows = map(json.loads, (bench.folder / "corpora/flores.jsonl").read_bytes().splitlines())
    bench.outputs.mkdir(parents=True, exist_ok=True)
    path = bench.outputs / f"flores-{language}.jsonl"
    path.write_text("".join(json.dumps({"text": row[language]}) + "\n" for row in rows))
    return str(path)


def _row(
    bench: Bench, model: str, language: str, mode: str, size: int, passages: int | str = "all", on_flores: bool = True
) -> list[Any]:
    settings: Json = {"tokenizer.mode": mode, "tokenizer.vocab_size": size, "eval.passages": passages}
    settings |= {"corpus.test": _flores(bench, language)} if on_flores else {}
    metrics = bench.run(bench.learning(model, language) | settings).metrics
    source, result, measure = metrics["source"], metrics["trained"], headline(metrics)
    row = [
        *(Path(model).name, f"{mode}, {language}, {size:,}" + ("" if on_flores else ", own domain"), TITLES[measure]),
        *(metrics[name]["agreement"][measure] for name in ("init", "trained")),
        "{:.3f}–{:.3f}".format(*result["agreement"][f"{measure}_interval"]),
        f"{source['bytes_per_token']:.2f} → {result['bytes_per_token']:.2f}",
        f"{source['parameters'] / 1e6:.0f}M → {result['parameters'] / 1e6:.0f}M",
    ]
    return row + ([f"{source['bits_per_byte']} → {result['bits_per_byte']}"] if source["bits_per_byte"] else [])


def encoder(bench: Bench) -> None:
    cases = [("prune", 16384), ("prune", 8192), ("replace", 16384), ("replace", 8192)]
    print_table(_HEADER, (_row(bench, ENCODER, "de", *case) for case in cases))


def heads(bench: Bench) -> None:
    cases: list[tuple[Any, ...]] = [(CLASSIFIER, "en", "prune", 8192), (TAGGER, "en", "extend", 28996 + 1024)]
    cases += [(TAGGER, "en", "extend", 28996 + 1024, 48, False)]  # FLORES has few of the new terms
    cases += [(model, "en", "prune", 8192, 24) for model in (RERANKER, SPANS)]
    print_table(_HEADER, (_row(bench, *case) for case in cases))


def seq2seq(bench: Bench) -> None:
    cases = [("en", "prune", 16384, 24), ("de", "extend", 32100 + 4096, 24)]
    print_table([*_HEADER, "the decoder's bits per byte"], (_row(bench, SEQ2SEQ, *case) for case in cases))


if __name__ == "__main__":
    main(__doc__, encoder, heads, seq2seq)
