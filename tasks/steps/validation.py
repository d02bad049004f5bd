"""The steps that measure what an extension lost on validation text, where a limit on that loss has sized it."""

from functools import partial
from pathlib import Path
from typing import cast

from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.corpus import TextSteps, start_text_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.steps.train import MODEL

LOSS = "loss.json"
_SCORED = "scored.json"
_PASSAGES = 16
"""Openings of documents, in each language. Half as many come from their insides."""


def validation_step(inputs: Inputs, text: TextSteps, target: Step, trained: Step) -> Step | None:
    """None for `train.from`, whose vocabulary is given, and for an automatic size whose training is left to others."""
    workflow, limit = inputs.workflow, inputs.workflow.tokenizer.loss_limit
    is_asked = workflow.train.tokens or workflow.tokenizer.max_loss is not None
    if limit is None or not (text.start and is_asked) or workflow.train.origin:
        return None
    settings, start = {"precision": inputs.scoring_precision}, text.parents("start")
    read, corpus = inputs.fingerprint("model"), {"corpus": Parent(text.corpus, ("train*", "validation*"))}
    scoring = partial(_score_source, in_halves=workflow.tokenizer.plans_for_speed)
    source = Step("validation:source", trained.stage, scoring, settings, read, corpus | start)
    build = partial(_validate, limit=limit, loss_scale=inputs.retries.loss_scale, shrinks=inputs.retries.shrinks)
    parents = {"model": Parent(trained, MODEL), "source": Parent(source), "tokenizer": Parent(target)} | start
    return Step("validation", trained.stage, build, settings, parents=parents)


def _nats(job: Job, folder: Path, passages: dict[str, list[str]], in_halves: bool) -> dict[str, list[float]]:
    """Of each passage, as `eval` scores it."""
    from tokengraft.pipeline.evaluate.score import score_passages
    from tokengraft.pipeline.evaluate.scorer import Scorer
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.vocab.files import read_vocabulary
    from tokengraft.pipeline.vocab.read_only import written_part

    vocabulary = read_vocabulary(folder).starting_with(start_text_of(job))
    scorer = Scorer(shared_model(folder, job.runtime), vocabulary, written_part(vocabulary) if in_halves else None)
    return {name: score_passages(scorer, own)["costs"]["nats"] for name, own in passages.items()}


def _score_source(job: Job, in_halves: bool) -> Json:
    from tokengraft.pipeline.corpus.folder import read_groups, read_test, read_test_by_language
    from tokengraft.pipeline.evaluate.passages import hold_out

    corpus = job.parents["corpus"]
    training = (table["text"].to_pylist() for table in read_groups(corpus / "train.parquet"))
    languages = read_test_by_language(corpus, "validation")
    held = hold_out({"test": read_test(corpus, "validation")}, languages, training, _PASSAGES)
    passages = {name: own.first + own.inside for name, own in (held.languages or {"": held.test}).items()}
    nats = _nats(job, job.folder("model", "weights"), passages, in_halves)
    write_json(job.out / _SCORED, {"passages": passages, "nats": nats, "in_halves": in_halves})
    return {"passages": sum(map(len, passages.values()))}


def _validate(job: Job, limit: float, loss_scale: float, shrinks: int) -> Json:
    """`check` holds each language to the limit, so the worst one counts."""
    from tokengraft.pipeline.evaluate.intervals import paired_rise
    from tokengraft.pipeline.tokenizer.grow import TRADE_FILE
    from tokengraft.pipeline.tokenizer.loss_limit import MOST_SHRINKS, rule_on
    from tokengraft.pipeline.tokenizer.request import Trade

    source, trade = read_json(job.parents["source"] / _SCORED), read_json(job.parents["tokenizer"] / TRADE_FILE)
    found = _nats(job, job.parents["model"], source["passages"], source["in_halves"])
    loss, error = max((paired_rise(source["nats"][name], own) for name, own in found.items()), key=sum)
    write_json(job.out / LOSS, measured := {"loss": round(loss, 4), "error": round(error, 4)})
    ruling = rule_on(loss, error, limit, cast(Trade, trade), loss_scale, shrinks < MOST_SHRINKS)
    return {**measured, "limit": limit, **ruling}
