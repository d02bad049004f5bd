"""The step that gathers sentences around listed terms, for `init` and `train` to learn from."""

from dataclasses import replace

from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import start
from tokengraft.tasks.stages.corpus import CONTEXTS, Text, texts_of, weights_of
from tokengraft.tasks.stages.tokenizer import TOKENIZER
from tokengraft.tasks.step import Job, Need, Step
from tokengraft.tasks.store import REPORT


def with_contexts(inputs: Inputs, text: Text, target: Step) -> Text:
    if not (inputs.workflow.tokenizer.words_file or inputs.workflow.tokenizer.only_listed):
        return text
    step = Step(
        "contexts",
        "tokenizer",
        _gather,
        version=2,
        settings=inputs.select("tokenizer.sample_mb", "precision", "seed") | weights_of(inputs),
        inputs=inputs.fingerprint("model"),
        parents={"tokenizer": Need(target, (*TOKENIZER, REPORT))} | text.needs("corpus") | text.needs_start,
    )
    return replace(text, contexts=step)


def _gather(job: Job) -> Json:
    from tokengraft.pipeline.model.decoding import Decoder
    from tokengraft.pipeline.teacher.contexts import gather_contexts
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder, workflow = job.parents["tokenizer"], job.workflow
    terms = [one["term"] for one in read_json(folder / REPORT)["terms"] if one["fate"] == "new token"]
    decoder = (lambda: Decoder(*start.source_of(job), workflow.seed)) if "start" in job.parents else None
    contexts, made = gather_contexts(
        load_vocabulary(folder), terms, texts_of(job, workflow.tokenizer.sample_mb), decoder
    )
    write_json(job.out / CONTEXTS, {"contexts": contexts})
    return {"contexts": len(contexts), "made_up": made}
