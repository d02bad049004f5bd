"""The `tokenizer` stage."""

from tokengraft.pipeline.json_files import Json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.step import Job, Need, Step

TOKENIZER = ("tokenizer*.json", "chat_template*")


def step(inputs: Inputs, text: Text) -> Step:
    # The origin's name is left out: its content is among the inputs.
    settings = inputs.select("tokenizer", "corpus.retain_share", "seed", without=("tokenizer.from",))
    return Step(
        "tokenizer",
        "tokenizer",
        _build,
        version=3,
        settings=settings | weights_of(inputs) | {"export.gguf": "gguf" in inputs.workflow.export},
        inputs=inputs.fingerprint("model.tokenizer", "tokenizer.from.tokenizer"),
        parents=text.needs("corpus", "retain"),
    )


def needs_tokenizer(target: Step) -> dict[str, Need]:
    return {"tokenizer": Need(target, TOKENIZER)}


def _build(job: Job) -> Json:
    from tokengraft.pipeline.tokenizer.build import build_tokenizer

    workflow = job.workflow
    adopted = job.inputs.folder("tokenizer.from", "tokenizer") if workflow.tokenizer.origin else None
    texts = texts_of(job, workflow.tokenizer.sample_mb)
    return build_tokenizer(job.inputs.folder("model", "tokenizer"), adopted, texts, workflow, job.out)
