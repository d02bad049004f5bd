"""The `eval` stage: steps that score each model, have it generate and try its export, and one that compares."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import parts
from tokengraft.tasks.steps import train
from tokengraft.tasks.steps.corpus import (
    LEARNED_FROM,
    Text,
    start_text_of,
    texts_of,
    vocabulary_of,
    weights_of,
)
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Need, Step
from tokengraft.tasks.steps.tokenizer import needs_tokenizer

if TYPE_CHECKING:
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.scorer import Scorer
    from tokengraft.pipeline.evaluate.task_score import Labelled

# The steps of `eval` in which the source and the result write.

WRITTEN = "generation.json"
_GENERATION_SCORES = "scores.json"
_VERSION = 3
_LANGUAGE_MB = 2
_WRITING_PER_SPELLING = 4


def _generation_needs(inputs: Inputs, text: Text, passages: Step, trained: Step) -> dict[str, Need]:
    if not (inputs.workflow.eval.prompts and inputs.pin("model").is_causal):
        return {}
    settings = inputs.select("eval.prompts", "language", "seed") | {"precision": inputs.scoring_precision}
    read, parents = inputs.fingerprint("model"), {"passages": Need(passages)} | text.needs_start
    source = Step("generation:source", "eval", _write_first_round, _VERSION, settings, read, parents)
    settings = settings | inputs.select("tokenizer.read_only") | weights_of(inputs)
    parents = parents | {"source": Need(source), "model": Need(trained, train.MODEL)} | text.needs("corpus")
    result = Step("generation:trained", "eval", _sample, _VERSION, settings, read, parents)
    return {step.name: Need(step) for step in (source, result)}


def add_scores(job: Job, metrics: Json) -> None:
    """And puts the texts themselves into the stage's folder."""
    if folder := job.parents.get("generation:trained"):
        write_json(job.out / WRITTEN, read_json(folder / WRITTEN))
        for name, scores in read_json(folder / _GENERATION_SCORES).items():
            metrics[name] |= scores


def _reader(job: Job, name: str) -> "Scorer":
    from tokengraft.pipeline.evaluate.scorer import Scorer
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime

    folder = job.inputs.folder("model", "weights") if name == "source" else job.parents["model"]
    runtime = Runtime.choose(job.workflow.device, job.inputs.scoring_precision)
    return Scorer(shared_model(folder, runtime), vocabulary_of(job, folder))


def _prompts(job: Job) -> "Prompts":
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.passages import HeldOut

    text = HeldOut.load(job.parents["passages"])
    languages: dict[str | None, list[str]] = {name: own.spare for name, own in text.languages.items()}
    return Prompts(text.test.spare, languages or {job.workflow.language: text.test.spare}, job.workflow.eval.prompts)


def _write_first_round(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.generation import source_round
    from tokengraft.pipeline.evaluate.scorer import score_spellings

    source, prompts = _reader(job, "source"), _prompts(job)
    spelling, writing = parts(1, _WRITING_PER_SPELLING)
    with spelling:
        spellings = score_spellings(source, prompts.passages[: prompts.count])
    with writing:
        written = source_round(source, prompts, job.workflow.seed)
    write_json(job.out / WRITTEN, {"written": written, "spellings": spellings})
    return {"texts": len(written["continuations"])}


def _sample(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.generation import sample_until_decided
    from tokengraft.pipeline.evaluate.generation_scores import Language, samples_in
    from tokengraft.pipeline.evaluate.scorer import describe_spellings, score_spellings
    from tokengraft.pipeline.tokenizer.statistics import saving

    first, prompts, seed = read_json(job.parents["source"] / WRITTEN), _prompts(job), job.workflow.seed
    old, texts = vocabulary_of(job, job.inputs.folder("model", "tokenizer")), texts_of(job, _LANGUAGE_MB)
    languages = [Language(own.train) for own in texts.languages.values()] or [Language(texts.train)]
    found: dict[str, Json] = {"source": {}, "trained": {}}
    (spelling, writing), saved = parts(1, _WRITING_PER_SPELLING), 0.0
    if not job.workflow.tokenizer.read_only:  # then it writes in the old tokens, and never as its tokenizer spells
        saved = saving(old, vocabulary_of(job, job.parents["model"]), prompts.passages)
        with spelling:
            own = score_spellings(_reader(job, "trained"), prompts.passages[: prompts.count])
        for name, spellings in (("source", first["spellings"]), ("trained", own)):
            found[name]["segmentation"] = describe_spellings(spellings)
    with writing:
        written, scores = sample_until_decided(
            first["written"], lambda name: _reader(job, name), old, prompts, languages, saved, (seed, seed)
        )
    write_json(job.out / WRITTEN, {name: samples_in(own) for name, own in written.items()})
    write_json(job.out / _GENERATION_SCORES, {name: found[name] | {"generation": own} for name, own in scores.items()})
    return {"rounds": {kind: len(rounds) for kind, rounds in written["trained"].items()}}


# The step of `eval` that tries the result's tokenizer and its export.

_FOUND = "round_trip.json"
_PASSAGES = 100


def round_trip_step(inputs: Inputs, text: Text, trained: Step) -> Step:
    parents = {"corpus": Need(text.corpus, ("test*",)), "model": Need(trained, train.MODEL)}
    return Step("round_trip", "eval", _try, inputs=inputs.fingerprint("model.tokenizer"), parents=parents)


def metrics_of(job: Job) -> Json:
    return {"round_trip": read_json(job.parents["round_trip"] / _FOUND)}


def _try(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test
    from tokengraft.pipeline.evaluate.passages import choose_passages
    from tokengraft.pipeline.export.hf import export_round_trip, tokenizer_round_trip
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    passages, model = choose_passages(read_test(job.parents["corpus"]), _PASSAGES), job.parents["model"]
    source = load_vocabulary(job.inputs.folder("model", "tokenizer"))
    found = tokenizer_round_trip(source, load_vocabulary(model), passages)
    runtime = Runtime.choose(job.workflow.device, job.inputs.scoring_precision)
    with TemporaryDirectory(dir=job.out) as scratch:
        found |= export_round_trip(model, Path(scratch) / "export", passages, runtime)
    write_json(job.out / _FOUND, found)
    return found


# The `eval` stage: a step that scores each model, and one that sets the scores side by side.

_SCORES = "scores.json"
TOKEN_COSTS = "token_costs.json"
KINDS = ("passages", "score", "round_trip", "generation", "eval")
_TEST = ("test*",)
_PROBED_FROM_MB = 1
# The steps that read one model run together, so that it is loaded once.
_ORDER = (
    *("score:source", "generation:source"),
    *("score:init", "score:control", "round_trip", "score:trained", "generation:trained"),
)


def evaluate_step(inputs: Inputs, text: Text, target: Step, initialized: Step | None, trained: Step) -> Step:
    passages = _passages_step(inputs, text)
    scored = partial(_score_step, inputs, text, passages)
    scores = {"source": scored("source", None)}
    if initialized:
        scores["init"] = scored("init", initialized, brief=trained is not initialized)
    scores["trained"] = scores["init"] if trained is initialized else scored("trained", trained)
    if inputs.workflow.eval.control and inputs.workflow.train.tokens:
        scores["control"] = scored("control", train.control_step(inputs, text))
    parents = {f"score:{name}": Need(score) for name, score in scores.items()}
    parents["round_trip"] = Need(round_trip_step(inputs, text, trained))
    parents |= _generation_needs(inputs, text, passages, trained)
    parents = dict(sorted(parents.items(), key=lambda parent: _ORDER.index(parent[0])))
    if inputs.pin("model").is_task_model:
        return Step("eval", "eval", _compare_tasks, parents=parents)
    parents |= needs_tokenizer(target) | _needs_text(text, LEARNED_FROM) | {"passages": Need(passages)}
    settings = inputs.select("align.sample_mb", "tokenizer.max_loss")
    return Step("eval", "eval", _compare, 3, settings | weights_of(inputs), parents=parents)


def _needs_text(text: Text, files: tuple[str, ...]) -> dict[str, Need]:
    return {name: Need(step, files) for name, step in (("corpus", text.corpus), ("retain", text.retain)) if step}


def _passages_step(inputs: Inputs, text: Text) -> Step:
    settings = inputs.select("eval.passages") | {"validation": inputs.workflow.tokenizer.max_loss is not None}
    return Step(
        "passages", "eval", _choose_passages, settings=settings, parents=_needs_text(text, LEARNED_FROM + _TEST)
    )


def _score_step(inputs: Inputs, text: Text, passages: Step, name: str, model: Step | None, brief: bool = False) -> Step:
    is_task = inputs.pin("model").is_task_model
    parents = _needs_text(text, _TEST) if is_task else {"passages": Need(passages, ("passages.json",))}
    probes = is_task and inputs.workflow.tokenizer.mode == "prune"
    parents |= {"learned": Need(text.corpus, LEARNED_FROM)} if probes else {}
    return Step(
        f"score:{name}",
        "eval",
        _score_task if is_task else partial(_score, brief),
        version=6,
        settings=inputs.select("eval", without=("eval.control", "eval.labelled", "eval.prompts"))
        | {"precision": inputs.scoring_precision, "brief": brief and not is_task}
        | (weights_of(inputs) if probes else {})
        | ({"tokenizer.read_only": True} if inputs.workflow.tokenizer.read_only else {}),
        inputs=inputs.fingerprint("eval.tasks", "eval.labelled", *([] if model and not probes else ["model"])),
        parents=parents | text.needs_start | ({"model": Need(model, train.MODEL)} if model else {}),
    )


def _test_of(folder: Path | None) -> list[str]:
    from tokengraft.pipeline.corpus.folder import read_test

    return read_test(folder) if folder else []


def _choose_passages(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_groups, read_test, read_test_by_language
    from tokengraft.pipeline.evaluate.passages import hold_out

    corpus = job.parents["corpus"]
    splits = {"test": read_test(corpus), "retain": _test_of(job.parents.get("retain"))}
    if job.workflow.tokenizer.max_loss is not None:
        splits["validation"] = read_test(corpus, "validation")
    tables = (table for folder in job.parents.values() for table in read_groups(folder / "train.parquet"))
    training = (table["text"].to_pylist() for table in tables)
    held_out = hold_out(splits, read_test_by_language(corpus), training, job.workflow.eval.passages)
    held_out.save(job.out)
    return {"passages": len(held_out.test.first), "inside": len(held_out.test.inside)}


def _score(brief: bool, job: Job) -> Json:
    from tokengraft.pipeline.evaluate.passages import HeldOut
    from tokengraft.pipeline.evaluate.score import score_model
    from tokengraft.pipeline.evaluate.scorer import Scorer
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import read_vocabulary

    settings, folder = job.workflow.eval, job.parents.get("model") or job.inputs.folder("model", "weights")
    model = shared_model(folder, Runtime.choose(job.workflow.device, job.inputs.scoring_precision))
    # As tokenizer.json has it, so that a score does not hang on a tokenizer class's defaults.
    writes = read_vocabulary(job.inputs.folder("model", "tokenizer")) if job.workflow.tokenizer.read_only else None
    reader = Scorer(model, read_vocabulary(folder).starting_with(start_text_of(job)), writes)
    scores = score_model(reader, HeldOut.load(job.parents["passages"]), settings, brief)
    scores["start"] = reader.vocabulary.label(reader.vocabulary.start)
    if settings.tasks:
        from tokengraft.pipeline.evaluate.harness import run_harness

        scores["tasks"] = run_harness(model, folder, settings.tasks, settings.task_limit)
    write_json(job.out / _SCORES, scores)
    return {"bits_per_byte": scores["bits_per_byte"]}


def _score_task(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test_by_language
    from tokengraft.pipeline.evaluate.task_score import beyond_corpus, score_task
    from tokengraft.pipeline.model.adapters.task import task_adapter
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder = job.parents.get("model") or job.inputs.folder("model", "weights")
    model = shared_model(folder, Runtime.choose(job.workflow.device, job.inputs.scoring_precision))
    task, corpus = task_adapter(model, load_vocabulary(folder), folder), job.parents["corpus"]
    others = {f"language:{name}": texts for name, texts in read_test_by_language(corpus).items()}
    others["retain"] = _test_of(job.parents.get("retain"))
    if "learned" in job.parents:
        source = load_vocabulary(job.inputs.folder("model", "tokenizer"))
        others["beyond"] = beyond_corpus(source, texts_of(job, _PROBED_FROM_MB).train, _test_of(corpus))
    scores: Json = score_task(task, folder, _test_of(corpus), others, job.workflow.eval) | {"kind": folder_kind(folder)}
    if labelled := read_labelled(job.inputs):
        scores["labelled"] = labelled.score(task)
    write_json(job.out / _SCORES, scores)
    return {"inputs": len(scores["inputs"])}


def read_labelled(inputs: Inputs) -> "Labelled | None":
    if not (path := inputs.workflow.eval.labelled):
        return None
    from transformers import AutoConfig

    from tokengraft.pipeline.evaluate.task_score import Labelled

    source = inputs.folder("model", "tokenizer")
    labels = AutoConfig.from_pretrained(source, trust_remote_code=False).id2label
    return Labelled.read(Path(path), str(folder_kind(source)), labels, inputs.workflow.corpus.encoding)


def _scores_of(job: Job) -> dict[str, Json]:
    names = (name for name in ("source", "init", "trained", "control") if f"score:{name}" in job.parents)
    return {name: read_json(job.parents[f"score:{name}"] / _SCORES) for name in names}


def _compare_tasks(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.agreement import compare_tasks

    scores = _scores_of(job)
    metrics = compare_tasks(scores["source"]["kind"], scores) | metrics_of(job)
    write_json(job.out / "metrics.json", metrics)
    return {name: metrics[name]["agreement"] for name in scores}


def _compare(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.passages import HeldOut
    from tokengraft.pipeline.evaluate.score import compare_scores
    from tokengraft.pipeline.vocab.files import load_vocabulary

    scores = _scores_of(job)
    write_json(job.out / TOKEN_COSTS, {name: own.pop("token_costs") for name, own in scores.items()})
    target, texts = load_vocabulary(job.parents["tokenizer"]), texts_of(job, job.workflow.align.sample_mb)
    metrics = compare_scores(
        scores, target, texts, HeldOut.load(job.parents["passages"]), job.workflow.tokenizer.max_loss
    )
    add_scores(job, metrics)
    write_json(job.out / "metrics.json", metrics | metrics_of(job))
    return {name: metrics[name]["bits_per_byte"] for name in (*scores, "bigram")}
