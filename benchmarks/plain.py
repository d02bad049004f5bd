"""The plain command, with no setting but the model, the language and the corpus."""

from typing import Any

from runner import GRANITE, INSTRUCT, SIZES, Bench, Json, main, print_table

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import check_run, outcome, tokens_saved

_MEASURES = ("bits_per_byte", "echo", "answering")


def _plain(bench: Bench, model: str, language: str) -> Json:
    return {"model": model, "language": language, "corpus.train": str(bench.text(language, "train"))}


def pairs(bench: Bench) -> None:
    def row(model: str, language: str) -> list[Any]:
        metrics = bench.run(_plain(bench, model, language)).metrics
        changes = [f"{metrics['source'][key]} → {metrics['trained'][key]}" for key in _MEASURES]
        verdict = outcome(check_run(metrics, Workflow(model=model)))
        return [f"{model}, {language}", f"{tokens_saved(metrics):.0%}", *changes, verdict]

    cases = ((GRANITE, "de"), (GRANITE, "ja"), (INSTRUCT, "uk"))
    print_table(["", "tokens saved", *_MEASURES, "check"], (row(*case) for case in cases))


def answering(bench: Bench) -> None:
    read_only = {"tokenizer.read_only": True, "tokenizer.vocab_size": SIZES[GRANITE] + 4096, "eval.prompts": 0}
    extended, reading = (bench.run(_plain(bench, GRANITE, "de") | more).metrics for more in ({}, read_only))
    models = {"the source": extended["source"], "read-only": reading["trained"], "extend": extended["trained"]}
    print_table(["", "answering"], ([name, scores["answering"]] for name, scores in models.items()))


if __name__ == "__main__":
    main(__doc__, pairs, answering)
