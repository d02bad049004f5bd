"""The step of `eval` that tries the result's tokenizer and its export."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import train
from tokengraft.tasks.stages.corpus import Text
from tokengraft.tasks.step import Job, Need, Step

_FOUND = "round_trip.json"
_PASSAGES = 100


def step(inputs: Inputs, text: Text, trained: Step) -> Step:
    parents = {"corpus": Need(text.corpus, ("test*",)), "model": Need(trained, train.MODEL)}
    return Step("round_trip", "eval", _try, inputs=inputs.fingerprint("model.tokenizer"), parents=parents)


def metrics_of(job: Job) -> Json:
    return {"round_trip": read_json(job.parents["round_trip"] / _FOUND)}


def _try(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test
    from tokengraft.pipeline.evaluate.passages import choose_passages
    from tokengraft.pipeline.export.round_trip import export_round_trip, tokenizer_round_trip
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
