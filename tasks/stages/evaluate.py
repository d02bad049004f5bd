"""The `eval` stage: a step that scores each model, and one that sets the scores side by side."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import generation, round_trip, start, train
from tokengraft.tasks.stages.corpus import LEARNED_FROM, Text, texts_of, weights_of
from tokengraft.tasks.stages.tokenizer import needs_tokenizer
from tokengraft.tasks.step import Job, Need, Step

if TYPE_CHECKING:
    from tokengraft.pipeline.evaluate.labelled import Labelled

_SCORES = "scores.json"
TOKEN_COSTS = "token_costs.json"
_TEST = ("test*",)
_PROBED_FROM_MB = 1
# The steps that read one model run together, so that it is loaded once.
_ORDER = (
    *("score:init", "score:control", "round_trip", "score:trained", "generation:trained"),
    *("score:source", "generation:source"),
)


def step(inputs: Inputs, text: Text, target: Step, initialized: Step, trained: Step) -> Step:
    scores = {
        "source": _score_step("source", inputs, text, None),
        "init": _score_step("init", inputs, text, initialized),
    }
    scores["trained"] = scores["init"] if trained is initialized else _score_step("trained", inputs, text, trained)
    if inputs.workflow.eval.control and inputs.workflow.train.tokens:
        scores["control"] = _score_step("control", inputs, text, train.control_step(inputs, text))
    parents = {f"score:{name}": Need(score) for name, score in scores.items()}
    parents["round_trip"] = Need(round_trip.step(inputs, text, trained))
    parents |= generation.needs(inputs, text, trained)
    parents = dict(sorted(parents.items(), key=lambda parent: _ORDER.index(parent[0])))
    if inputs.pin("model").is_task_model:
        return Step("eval", "eval", _compare_tasks, parents=parents)
    parents |= needs_tokenizer(target) | _needs_text(text, LEARNED_FROM + _TEST)
    settings = inputs.select("eval.passages", "align.sample_mb", "tokenizer.mode", "tokenizer.max_loss")
    return Step("eval", "eval", _compare, 2, settings | weights_of(inputs), parents=parents)


def _needs_text(text: Text, files: tuple[str, ...]) -> dict[str, Need]:
    return {name: Need(step, files) for name, step in (("corpus", text.corpus), ("retain", text.retain)) if step}


def _score_step(name: str, inputs: Inputs, text: Text, model: Step | None) -> Step:
    has_budget = inputs.workflow.tokenizer.max_loss is not None
    parents = _needs_text(text, _TEST) | text.needs_start
    probes = inputs.pin("model").is_task_model and inputs.workflow.tokenizer.mode == "prune"
    parents |= {"learned": Need(text.corpus, LEARNED_FROM)} if probes else {}
    parents |= {"validation": Need(text.corpus, ("validation*",))} if has_budget else {}
    return Step(
        f"score:{name}",
        "eval",
        _score_task if inputs.pin("model").is_task_model else _score,
        version=4,
        settings=inputs.select("eval", without=("eval.control", "eval.labelled", "eval.prompts"))
        | {"precision": inputs.scoring_precision}
        | (weights_of(inputs) if probes else {})
        | ({"tokenizer.read_only": True} if inputs.workflow.tokenizer.read_only else {}),
        inputs=inputs.fingerprint("eval.tasks", "eval.labelled", *([] if model and not probes else ["model"])),
        parents=parents | ({"model": Need(model, train.MODEL)} if model else {}),
    )


def _test_of(folder: Path | None) -> list[str]:
    from tokengraft.pipeline.corpus.folder import read_test

    return read_test(folder) if folder else []


def _score(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test, read_test_by_language
    from tokengraft.pipeline.evaluate.passages import choose_passages
    from tokengraft.pipeline.evaluate.reader import Reader
    from tokengraft.pipeline.evaluate.score import score_model, score_passages
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import read_vocabulary

    settings, folder = job.workflow.eval, job.parents.get("model") or job.inputs.folder("model", "weights")
    model = shared_model(folder, Runtime.choose(job.workflow.device, job.inputs.scoring_precision))
    test, retain = _test_of(job.parents["corpus"]), _test_of(job.parents.get("retain"))
    languages = read_test_by_language(job.parents["corpus"])
    # As tokenizer.json has it, so that a score does not hang on a tokenizer class's defaults.
    writes = read_vocabulary(job.inputs.folder("model", "tokenizer")) if job.workflow.tokenizer.read_only else None
    reader = Reader(model, read_vocabulary(folder).starting_with(start.text_of(job)), writes)
    scores = score_model(reader, test, retain, languages, settings)
    scores["start"] = reader.vocabulary.label(reader.vocabulary.start)
    if "validation" in job.parents and (validation := read_test(job.parents["validation"], "validation")):
        scores["validation"] = score_passages(reader, choose_passages(validation, settings.passages))
        del scores["validation"]["token_costs"]
    if settings.tasks:
        from tokengraft.pipeline.evaluate.harness import run_harness

        scores["tasks"] = run_harness(model, folder, settings.tasks, settings.task_limit)
    write_json(job.out / _SCORES, scores)
    return {"bits_per_byte": scores["bits_per_byte"]}


def _score_task(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test_by_language
    from tokengraft.pipeline.evaluate.task_probes import beyond_corpus
    from tokengraft.pipeline.evaluate.task_score import score_task
    from tokengraft.pipeline.model.kinds.task import task_of
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder = job.parents.get("model") or job.inputs.folder("model", "weights")
    model = shared_model(folder, Runtime.choose(job.workflow.device, job.inputs.scoring_precision))
    task, corpus = task_of(model, load_vocabulary(folder), folder), job.parents["corpus"]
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

    from tokengraft.pipeline.evaluate.labelled import Labelled

    source = inputs.folder("model", "tokenizer")
    labels = AutoConfig.from_pretrained(source, trust_remote_code=False).id2label
    return Labelled.read(Path(path), str(folder_kind(source)), labels, inputs.workflow.corpus.encoding)


def _scores_of(job: Job) -> dict[str, Json]:
    names = (name for name in ("source", "init", "trained", "control") if f"score:{name}" in job.parents)
    return {name: read_json(job.parents[f"score:{name}"] / _SCORES) for name in names}


def _compare_tasks(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.task_compare import compare_tasks

    scores = _scores_of(job)
    metrics = compare_tasks(scores["source"]["kind"], scores) | round_trip.metrics_of(job)
    write_json(job.out / "metrics.json", metrics)
    return {name: metrics[name]["agreement"] for name in scores}


def _compare(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.compare import compare_scores
    from tokengraft.pipeline.vocab.files import load_vocabulary

    scores = _scores_of(job)
    texts = texts_of(job, job.workflow.align.sample_mb)
    write_json(job.out / TOKEN_COSTS, {name: own.pop("token_costs") for name, own in scores.items()})
    metrics = compare_scores(
        scores,
        load_vocabulary(job.parents["tokenizer"]),
        texts,
        _test_of(job.parents["corpus"]),
        _test_of(job.parents.get("retain")),
        job.workflow.eval.passages,
        job.workflow.tokenizer,
    )
    generation.add_scores(job, metrics, texts)
    write_json(job.out / "metrics.json", metrics | round_trip.metrics_of(job))
    return {name: metrics[name]["bits_per_byte"] for name in (*scores, "bigram")}
