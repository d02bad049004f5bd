"""The steps of `eval` in which the source and the result write."""

from typing import TYPE_CHECKING

from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import parts
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import start, train
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.step import Job, Need, Step

if TYPE_CHECKING:
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.reader import Reader

WRITTEN = "generation.json"
_SCORES = "scores.json"
_VERSION = 3
_LANGUAGE_MB = 2
_WRITING_PER_SPELLING = 4


def needs(inputs: Inputs, text: Text, passages: Step, trained: Step) -> dict[str, Need]:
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
        for name, scores in read_json(folder / _SCORES).items():
            metrics[name] |= scores


def _reader(job: Job, name: str) -> "Reader":
    from tokengraft.pipeline.evaluate.reader import Reader
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime

    folder = job.inputs.folder("model", "weights") if name == "source" else job.parents["model"]
    runtime = Runtime.choose(job.workflow.device, job.inputs.scoring_precision)
    return Reader(shared_model(folder, runtime), start.vocabulary_of(job, folder))


def _prompts(job: Job) -> "Prompts":
    from tokengraft.pipeline.evaluate.generation import Prompts
    from tokengraft.pipeline.evaluate.held_out import HeldOut

    text = HeldOut.load(job.parents["passages"])
    languages: dict[str | None, list[str]] = {name: own.spare for name, own in text.languages.items()}
    return Prompts(text.test.spare, languages or {job.workflow.language: text.test.spare}, job.workflow.eval.prompts)


def _write_first_round(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.sampling import source_round
    from tokengraft.pipeline.evaluate.segmentation import score_spellings

    source, prompts = _reader(job, "source"), _prompts(job)
    spelling, writing = parts(1, _WRITING_PER_SPELLING)
    with spelling:
        spellings = score_spellings(source, prompts.passages[: prompts.count])
    with writing:
        written = source_round(source, prompts, job.workflow.seed)
    write_json(job.out / WRITTEN, {"written": written, "spellings": spellings})
    return {"texts": len(written["continuations"])}


def _sample(job: Job) -> Json:
    from tokengraft.pipeline.evaluate.drift import Language
    from tokengraft.pipeline.evaluate.generation_scores import samples_in
    from tokengraft.pipeline.evaluate.sampling import sample_until_decided
    from tokengraft.pipeline.evaluate.segmentation import describe_spellings, score_spellings
    from tokengraft.pipeline.tokenizer.statistics import saving

    first, prompts, seed = read_json(job.parents["source"] / WRITTEN), _prompts(job), job.workflow.seed
    old, texts = start.vocabulary_of(job, job.inputs.folder("model", "tokenizer")), texts_of(job, _LANGUAGE_MB)
    languages = [Language(own.train) for own in texts.languages.values()] or [Language(texts.train)]
    found: dict[str, Json] = {"source": {}, "trained": {}}
    (spelling, writing), saved = parts(1, _WRITING_PER_SPELLING), 0.0
    if not job.workflow.tokenizer.read_only:  # then it writes in the old tokens, and never as its tokenizer spells
        saved = saving(old, start.vocabulary_of(job, job.parents["model"]), prompts.passages)
        with spelling:
            own = score_spellings(_reader(job, "trained"), prompts.passages[: prompts.count])
        for name, spellings in (("source", first["spellings"]), ("trained", own)):
            found[name]["segmentation"] = describe_spellings(spellings)
    with writing:
        written, scores = sample_until_decided(
            first["written"], lambda name: _reader(job, name), old, prompts, languages, saved, (seed, seed)
        )
    write_json(job.out / WRITTEN, {name: samples_in(own) for name, own in written.items()})
    write_json(job.out / _SCORES, {name: found[name] | {"generation": own} for name, own in scores.items()})
    return {"rounds": {kind: len(rounds) for kind, rounds in written["trained"].items()}}
