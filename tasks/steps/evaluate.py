"""The `eval` stage: steps that score each model, have it generate and try its export, and one that compares."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import parts
from tokengraft.tasks.steps.corpus import LEARNED_FROM, TextSteps, model_of, start_text_of, texts_of, vocabulary_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.steps.tokenizer import tokenizer_parent
from tokengraft.tasks.steps.train import MODEL, control_step
from tokengraft.tasks.steps.translation import score_steps
from tokengraft.tasks.steps.validation import LOSS

if TYPE_CHECKING:
    from tokengraft.pipeline.evaluate.agreement import Labelled
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.retrieval import Retrieval
    from tokengraft.pipeline.evaluate.scorer import Scorer

KINDS = ("passages", "score", "round_trip", "generation", "eval")
WRITTEN = "generation.json"
TOKEN_COSTS = "token_costs.json"
_SCORES = "scores.json"
_ROUND_TRIP = "round_trip.json"
_TEST = ("test*",)
_ROUND_TRIP_PASSAGES = 100
_PROBE_SAMPLE_MB = 1
_LANGUAGE_SAMPLE_MB = 2
_GENERATION_PER_SPELLING = 4
_GENERATION_VERSION = 4
# The steps that read one model run together, so that it is loaded once.
_ORDER = (
    *("score:source", "generation:source"),
    *("score:init", "score:control", "round_trip", "score:trained", "generation:trained"),
)


def evaluate_step(
    inputs: Inputs,
    text: TextSteps,
    target: Step,
    initialized: Step | None,
    trained: Step,
    validated: Step | None = None,
) -> Step:
    if text.translated and text.parallel:
        return _evaluate_translation(inputs, text, text.parallel, initialized, trained)
    passages = _passages_step(inputs, text)
    scored = partial(_score_step, inputs, text, passages, target)
    steps = {"score:source": scored("source", None)}
    if initialized:
        steps["score:init"] = scored("init", initialized, brief=trained is not initialized)
    steps["score:trained"] = steps["score:init"] if trained is initialized else scored("trained", trained)
    if inputs.workflow.eval.control and inputs.workflow.train.tokens:
        steps["score:control"] = scored("control", control_step(inputs, text))
    steps["round_trip"] = _round_trip_step(inputs, text, trained)
    if inputs.workflow.eval.prompts and inputs.pin("model").is_causal:
        steps |= {step.name: step for step in _generation_steps(inputs, text, passages, trained)}
    parents = {alias: Parent(steps[alias]) for alias in _ORDER if alias in steps}
    if inputs.pin("model").is_task_model:
        return Step("eval", "eval", _compare_tasks, parents=parents, version=2)
    parents |= tokenizer_parent(target) | _text_parents(text, LEARNED_FROM) | {"passages": Parent(passages)}
    parents |= {"validation": Parent(validated)} if validated else {}
    settings = inputs.select("align.sample_mb", "tokenizer.max_loss") | inputs.language_weights
    return Step("eval", "eval", _compare, settings, parents=parents, version=4)


def _evaluate_translation(
    inputs: Inputs, text: TextSteps, pairs: Step, initialized: Step | None, trained: Step
) -> Step:
    models = {"init": initialized, "trained": None if trained is initialized else trained}
    steps = score_steps(inputs, pairs, {name: Parent(step, MODEL) for name, step in models.items() if step})
    steps["score:trained"] = steps["score:init" if trained is initialized else "score:trained"]
    steps["round_trip"] = _round_trip_step(inputs, text, trained)
    return Step(
        "eval", "eval", _compare_translators, parents={one: Parent(steps[one]) for one in _ORDER if one in steps}
    )


def read_labelled(workflow: Workflow, model: Path) -> "Labelled | Retrieval | None":
    if not (path := workflow.eval.labelled):
        return None
    from transformers import AutoConfig

    from tokengraft.pipeline.evaluate.agreement import Labelled
    from tokengraft.pipeline.evaluate.judgments import holds_judgments
    from tokengraft.pipeline.evaluate.retrieval import MOST_QUERIES, Retrieval

    kind, encoding = str(folder_kind(model)), workflow.corpus.encoding
    if kind in MOST_QUERIES and Path(path).exists() and holds_judgments(Path(path), encoding):
        return Retrieval.read(Path(path), kind, encoding, whole=workflow.eval.passages == "all")
    labels = AutoConfig.from_pretrained(model, trust_remote_code=False).id2label
    return Labelled.read(Path(path), kind, labels, encoding)


def _text_parents(text: TextSteps, files: tuple[str, ...]) -> dict[str, Parent]:
    return {name: Parent(step, files) for name, step in (("corpus", text.corpus), ("retain", text.retain)) if step}


def _test_of(job: Job, parent: str) -> list[str]:
    from tokengraft.pipeline.corpus.folder import read_test

    return read_test(job.parents[parent]) if parent in job.parents else []


def _passages_step(inputs: Inputs, text: TextSteps) -> Step:
    parents = _text_parents(text, LEARNED_FROM + _TEST)
    return Step("passages", "eval", _choose_passages, inputs.select("eval.passages"), parents=parents, version=2)


def _choose_passages(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_groups, read_test, read_test_by_language
    from tokengraft.pipeline.evaluate.passages import hold_out

    corpus = job.parents["corpus"]
    splits = {"test": read_test(corpus), "retain": _test_of(job, "retain")}
    tables = (table for folder in job.parents.values() for table in read_groups(folder / "train.parquet"))
    training = (table["text"].to_pylist() for table in tables)
    held_out = hold_out(splits, read_test_by_language(corpus), training, job.workflow.eval.passages)
    held_out.save(job.out)
    return {"passages": len(held_out.test.first), "inside": len(held_out.test.inside)}


def _score_step(
    inputs: Inputs, text: TextSteps, passages: Step, target: Step, name: str, model: Step | None, brief: bool = False
) -> Step:
    """With no `model`, of the source."""
    settings = inputs.select("eval", without=("eval.control", "eval.labelled", "eval.prompts"))
    settings["precision"] = inputs.scoring_precision
    read = inputs.fingerprint("eval.tasks", "eval.labelled", *([] if model else ["model"]))
    if inputs.pin("model").is_task_model:
        build, parents = _score_task, _text_parents(text, _TEST)
        if inputs.workflow.tokenizer.mode == "prune":
            parents["learned"] = Parent(text.corpus, LEARNED_FROM)
            settings, read = settings | inputs.language_weights, read | inputs.fingerprint("model")
    else:
        build, parents = partial(_score, brief=brief), {"passages": Parent(passages, ("passages.json",))}
    if inputs.workflow.tokenizer.read_only:
        settings["tokenizer.read_only"] = True
        read |= inputs.fingerprint("model.tokenizer") if model else {}
    if inputs.workflow.tokenizer.plans_for_speed:
        build = partial(_score, brief=brief, in_halves=True)
        parents |= tokenizer_parent(target) if name in ("init", "trained") else {}
    parents |= text.parents("start") | ({"model": Parent(model, MODEL)} if model else {})
    return Step(f"score:{name}", "eval", build, settings, read, parents, version=8)


def _score(job: Job, brief: bool, in_halves: bool = False) -> Json:
    from tokengraft.pipeline.evaluate.passages import HeldOut
    from tokengraft.pipeline.evaluate.score import score_model
    from tokengraft.pipeline.evaluate.scorer import Scorer
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.vocab.files import read_vocabulary
    from tokengraft.pipeline.vocab.read_only import written_part

    settings, folder = job.workflow.eval, job.parents.get("model") or job.folder("model", "weights")
    model = shared_model(folder, job.runtime)
    # As tokenizer.json has it, so that a score does not hang on a tokenizer class's defaults.
    writes = read_vocabulary(job.folder("model", "tokenizer")) if job.workflow.tokenizer.read_only else None
    if in_halves:  # by the run's own tokenizer, since another tool may have saved the folder without the mark
        writes = written_part(read_vocabulary(job.parents.get("tokenizer", folder)))
    scorer = Scorer(model, read_vocabulary(folder).starting_with(start_text_of(job)), writes)
    scores = score_model(scorer, HeldOut.load(job.parents["passages"]), settings, brief, "model" not in job.parents)
    scores["start"] = scorer.vocabulary.label(scorer.vocabulary.start)
    if settings.tasks:
        from tokengraft.pipeline.evaluate.harness import run_harness

        scores["tasks"] = run_harness(model, folder, settings.tasks, settings.task_limit)
    write_json(job.out / _SCORES, scores)
    return {"bits_per_byte": scores["bits_per_byte"]}


def _score_task(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test_by_language
    from tokengraft.pipeline.evaluate.score import beyond_corpus, score_task
    from tokengraft.pipeline.model.adapters.task import task_adapter

    folder, test = job.parents.get("model") or job.folder("model", "weights"), _test_of(job, "corpus")
    task = task_adapter(*model_of(job, folder), folder)
    others = {f"languages.{name}": texts for name, texts in read_test_by_language(job.parents["corpus"]).items()}
    others["retain"] = _test_of(job, "retain")
    if "learned" in job.parents:
        source = vocabulary_of(job, job.folder("model", "tokenizer"))
        others["beyond"] = beyond_corpus(source, texts_of(job, _PROBE_SAMPLE_MB).train, test)
    scores: Json = score_task(task, folder, test, others, job.workflow.eval) | {"kind": folder_kind(folder)}
    if labelled := read_labelled(job.workflow, folder):
        scores["labelled"] = labelled.score(task)
    write_json(job.out / _SCORES, scores)
    return {"inputs": len(scores["inputs"])}


def _round_trip_step(inputs: Inputs, text: TextSteps, trained: Step) -> Step:
    """It tries the result's tokenizer and its export."""
    settings = {} if inputs.scoring_precision == "fp32" else {"precision": inputs.scoring_precision}
    parents = {"corpus": Parent(text.corpus, _TEST), "model": Parent(trained, MODEL)}
    read = inputs.fingerprint("model.tokenizer")
    return Step("round_trip", "eval", _try_round_trip, settings, read, parents, version=2)


def _try_round_trip(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.passages import choose_passages
    from tokengraft.pipeline.export.hf import export_round_trip, tokenizer_round_trip
    from tokengraft.pipeline.vocab.files import load_vocabulary

    passages, model = choose_passages(_test_of(job, "corpus"), _ROUND_TRIP_PASSAGES), job.parents["model"]
    found = tokenizer_round_trip(load_vocabulary(job.folder("model", "tokenizer")), load_vocabulary(model), passages)
    with TemporaryDirectory(dir=job.out) as scratch:
        found |= export_round_trip(model, Path(scratch) / "export", passages, job.runtime)
    write_json(job.out / _ROUND_TRIP, found)
    return found


def _generation_steps(inputs: Inputs, text: TextSteps, passages: Step, trained: Step) -> tuple[Step, Step]:
    """The source's first round, which runs share, and then the rounds of both until the checks are decided."""
    settings = inputs.select("eval.prompts", "language", "seed") | {"precision": inputs.scoring_precision}
    read, parents = inputs.fingerprint("model"), {"passages": Parent(passages)} | text.parents("start")
    source = Step(
        "generation:source", "eval", _generate_first_round, settings, read, parents, version=_GENERATION_VERSION
    )
    settings = settings | inputs.select("tokenizer.read_only") | inputs.language_weights
    parents = parents | {"source": Parent(source), "model": Parent(trained, MODEL)} | text.parents("corpus")
    return source, Step(
        "generation:trained", "eval", _generate_rounds, settings, read, parents, version=_GENERATION_VERSION
    )


def _scorer(job: Job, name: str) -> "Scorer":
    from tokengraft.pipeline.evaluate.scorer import Scorer

    return Scorer(*model_of(job, None if name == "source" else job.parents["model"]))


def _prompts(job: Job) -> "Prompts":
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.passages import HeldOut

    text = HeldOut.load(job.parents["passages"])
    languages: dict[str | None, list[str]] = {name: own.spare for name, own in text.languages.items()}
    return Prompts(text.test.spare, languages or {job.workflow.language: text.test.spare}, job.workflow.eval.prompts)


def _generate_first_round(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.generation import source_round
    from tokengraft.pipeline.evaluate.scorer import score_spellings

    source, prompts = _scorer(job, "source"), _prompts(job)
    spelling, generating = parts(1, _GENERATION_PER_SPELLING)
    with spelling:
        spellings = score_spellings(source, prompts.passages[: prompts.count])
    with generating:
        written = source_round(source, prompts, job.workflow.seed)
    write_json(job.out / WRITTEN, {"written": written, "spellings": spellings})
    return {"texts": len(written["continuations"])}


def _generate_rounds(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.generation import LanguageProfile, sample_until_decided, samples_in
    from tokengraft.pipeline.evaluate.scorer import describe_spellings, score_spellings
    from tokengraft.pipeline.tokenizer.statistics import saving
    from tokengraft.pipeline.vocab.read_only import written_part

    first, prompts, seed = read_json(job.parents["source"] / WRITTEN), _prompts(job), job.workflow.seed
    old, texts = vocabulary_of(job, job.folder("model", "tokenizer")), texts_of(job, _LANGUAGE_SAMPLE_MB)
    languages = [LanguageProfile(own.train) for own in texts.languages.values()] or [LanguageProfile(texts.train)]
    found: dict[str, Json] = {"source": {}, "trained": {}}
    spelling, generating = parts(1, _GENERATION_PER_SPELLING)
    new = vocabulary_of(job, job.parents["model"])
    writes = old if job.workflow.tokenizer.read_only else written_part(new)
    saved = saving(old, writes, prompts.passages)
    if writes is new:  # else it never generates as its tokenizer spells
        with spelling:
            own = score_spellings(_scorer(job, "trained"), prompts.passages[: prompts.count])
        for name, spellings in (("source", first["spellings"]), ("trained", own)):
            found[name]["segmentation"] = describe_spellings(spellings)
    with generating:
        written, scores = sample_until_decided(
            first["written"], partial(_scorer, job), old, prompts, languages, saved, (seed, seed)
        )
    write_json(job.out / WRITTEN, {name: samples_in(own) for name, own in written.items()})
    write_json(job.out / _SCORES, {name: found[name] | {"generation": own} for name, own in scores.items()})
    return {"rounds": {kind: len(rounds) for kind, rounds in written["trained"].items()}}


def _scores_of(job: Job) -> dict[str, Json]:
    names = (name for name in ("source", "init", "trained", "control") if f"score:{name}" in job.parents)
    return {name: read_json(job.parents[f"score:{name}"] / _SCORES) for name in names}


def _write_metrics(job: Job, metrics: Json) -> None:
    write_json(job.out / "metrics.json", metrics | {"round_trip": read_json(job.parents["round_trip"] / _ROUND_TRIP)})


def _compare_tasks(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.score import compare_tasks

    scores = _scores_of(job)
    _write_metrics(job, metrics := compare_tasks(scores["source"]["kind"], scores))
    return {name: metrics[name]["agreement"] for name in scores}


def _compare_translators(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.translation import compare_translators

    _write_metrics(job, metrics := compare_translators(_scores_of(job)))
    return {name: metrics[name]["chrf"] for name in ("source", "trained")}


def _compare(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.passages import HeldOut
    from tokengraft.pipeline.evaluate.score import compare_scores
    from tokengraft.pipeline.vocab.files import load_vocabulary

    scores, held_out = _scores_of(job), HeldOut.load(job.parents["passages"])
    write_json(job.out / TOKEN_COSTS, {name: own.pop("token_costs") for name, own in scores.items()})
    target, texts = load_vocabulary(job.parents["tokenizer"]), texts_of(job, job.workflow.align.sample_mb)
    validation = read_json(job.parents["validation"] / LOSS)["loss"] if "validation" in job.parents else None
    metrics = compare_scores(scores, target, texts, held_out, job.workflow.tokenizer.max_loss, validation)
    if generated := job.parents.get("generation:trained"):
        write_json(job.out / WRITTEN, read_json(generated / WRITTEN))
        for name, own in read_json(generated / _SCORES).items():
            metrics[name] |= own
    _write_metrics(job, metrics)
    return {name: metrics[name]["bits_per_byte"] for name in (*scores, "bigram")}
