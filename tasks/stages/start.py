"""The step that finds what text is read after, so that the source and the result are both given that."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.step import Job, Need, Step

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_START = "start.json"
"""Only the choice, so that what the source generates is shared by every corpus that leads to the same one."""
_SAMPLE_MB = 1


def step(inputs: Inputs, corpus: Step | None) -> Step:
    return Step(
        "start",
        _first_stage(inputs),
        _choose,
        settings=inputs.select("precision"),
        inputs=inputs.fingerprint("model"),
        parents={"corpus": Need(corpus, ("validation*",))} if corpus else {},
    )


def _first_stage(inputs: Inputs) -> str:
    """The first that runs the model, so that no earlier one loads it."""
    workflow = inputs.workflow
    if not workflow.corpus.retain:
        return "tokenizer" if inputs.has_corpus else "corpus"
    if workflow.tokenizer.is_priced or inputs.is_auto:
        return "tokenizer"
    if workflow.init.method == "auto" or METHODS[workflow.init.method].reads("start") or workflow.tokenizer.read_only:
        return "init"
    return "train" if workflow.train.tokens else "eval"


def needs(start: Step | None) -> dict[str, Need]:
    return {"start": Need(start, (_START,))} if start else {}


def text_of(job: Job) -> str | None:
    return read_json(job.parents["start"] / _START)["text"] if "start" in job.parents else None


def vocabulary_of(job: Job, folder: Path) -> "Vocabulary":
    from tokengraft.pipeline.vocab.files import load_vocabulary

    return load_vocabulary(folder).starting_with(text_of(job))


def source_of(job: Job) -> tuple["PreTrainedModel", "Vocabulary"]:
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime

    folder = job.inputs.folder("model", "weights")
    return shared_model(folder, Runtime.choose(job.workflow.device, job.workflow.precision)), vocabulary_of(job, folder)


def _choose(job: Job) -> Json:
    from tokengraft.pipeline.config.corpus import CorpusSettings
    from tokengraft.pipeline.corpus.folder import read_texts
    from tokengraft.pipeline.teacher.start import choose_start

    texts = read_texts(job.parents.get("corpus"), None, None, CorpusSettings(), _SAMPLE_MB).validation
    report = choose_start(*source_of(job), texts)
    write_json(job.out / _START, {"text": report["text"]})
    return report
