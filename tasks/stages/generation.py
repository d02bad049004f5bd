"""The steps of `eval` in which the source and the result write."""

from typing import TYPE_CHECKING

from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import start, train
from tokengraft.tasks.stages.corpus import Text
from tokengraft.tasks.step import Job, Need, Step

if TYPE_CHECKING:
    from tokengraft.pipeline.corpus.sample import CorpusSample

WRITTEN = "generation.json"


def needs(inputs: Inputs, text: Text, trained: Step) -> dict[str, Need]:
    if not (inputs.workflow.eval.prompts and inputs.pin("model").is_causal):
        return {}
    settings = inputs.select("eval.prompts", "language") | {"precision": inputs.scoring_precision}
    parents = {"corpus": Need(text.corpus, ("test*",))} | text.needs_start
    models = {"generation:source": {}, "generation:trained": {"model": Need(trained, train.MODEL)}}
    return {
        name: Need(Step(name, "eval", _write, 2, settings, inputs.fingerprint("model"), parents | model))
        for name, model in models.items()
    }


def add_scores(job: Job, metrics: Json, texts: "CorpusSample") -> None:
    """And puts the texts themselves into the stage's folder."""
    if "generation:source" not in job.parents:
        return
    from tokengraft.pipeline.evaluate.generation_scores import score_generation
    from tokengraft.pipeline.evaluate.segmentation import describe_spellings

    written = {name: read_json(job.parents[f"generation:{name}"] / WRITTEN) for name in ("source", "trained")}
    for name, own in written.items():
        spellings = own.pop("spellings")
        if not job.workflow.tokenizer.read_only:  # then its tokenizer's own spelling is one that it never writes
            metrics[name]["segmentation"] = describe_spellings(spellings)
    write_json(job.out / WRITTEN, written)
    saved = 1 - metrics["source"]["bytes_per_token"] / metrics["trained"]["bytes_per_token"]
    for name, scores in score_generation(written, texts, 0 if job.workflow.tokenizer.read_only else saved).items():
        metrics[name]["generation"] = scores


def _write(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test, read_test_by_language
    from tokengraft.pipeline.evaluate.generation import Writer, source_nats
    from tokengraft.pipeline.evaluate.passages import choose_passages
    from tokengraft.pipeline.evaluate.reader import Reader
    from tokengraft.pipeline.evaluate.segmentation import score_spellings
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime

    source, corpus = job.inputs.folder("model", "weights"), job.parents["corpus"]
    runtime, folder = (
        Runtime.choose(job.workflow.device, job.inputs.scoring_precision),
        job.parents.get("model", source),
    )
    test, old = read_test(corpus), start.vocabulary_of(job, source)
    languages: dict[str | None, list[str]] = {name: own for name, own in read_test_by_language(corpus).items() if own}
    reader = Reader(shared_model(folder, runtime), old if folder == source else start.vocabulary_of(job, folder))
    written = Writer(reader, old).write_all(test, languages or {job.workflow.language: test}, job.workflow.eval.prompts)
    written["spellings"] = score_spellings(reader, choose_passages(test, job.workflow.eval.prompts))
    if folder != source:
        del reader  # one model at a time
        reader = Reader(shared_model(source, runtime), old)
    write_json(job.out / WRITTEN, written | {"source_nats": source_nats(reader, written["continuations"])})
    return {"texts": len(written["continuations"])}
