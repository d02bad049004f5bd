"""The `tokenizer` stage."""

from functools import partial

from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.stages.start import source_of
from tokengraft.tasks.step import Job, Need, Step

TOKENIZER = ("tokenizer*.json", "chat_template*")
_PRICED_FROM_MB = 32


def step(inputs: Inputs, text: Text) -> Step:
    # Names of files are left out: their content is among the inputs.
    settings = inputs.select(
        "tokenizer", "corpus.retain_share", "seed", without=("tokenizer.from", "tokenizer.words_file")
    )
    parents = text.needs("corpus", "retain")
    if inputs.workflow.tokenizer.is_priced and text.start:
        parents["surprisal"] = needs_surprisal(inputs, text, inputs.workflow.tokenizer.priced_tokens)
    return Step(
        "tokenizer",
        "tokenizer",
        _build,
        version=11,
        settings=settings | weights_of(inputs) | {"export.gguf": "gguf" in inputs.workflow.export},
        inputs=inputs.fingerprint("model.tokenizer", "tokenizer.from.tokenizer", "tokenizer.words_file"),
        parents=parents,
    )


def needs_surprisal(inputs: Inputs, text: Text, tokens: int) -> Need:
    step = Step(
        "surprisal",
        "tokenizer",
        partial(_measure_surprisal, tokens),
        settings={"tokenizer.priced_tokens": tokens} | inputs.select("precision") | weights_of(inputs),
        inputs=inputs.fingerprint("model"),
        parents=text.needs("corpus") | text.needs_start,
    )
    return Need(step, ("surprisal.json",))


def needs_tokenizer(target: Step) -> dict[str, Need]:
    return {"tokenizer": Need(target, TOKENIZER)}


def _measure_surprisal(tokens: int, job: Job) -> Json:
    from tokengraft.pipeline.teacher.surprisal import measure_surprisal

    texts = texts_of(job, _PRICED_FROM_MB)
    surprisal = measure_surprisal(*source_of(job), texts.train, texts.validation, tokens)
    surprisal.save(job.out)
    return {"passages": len(surprisal.choosing), "held_out_passages": len(surprisal.held_out)}


def _build(job: Job) -> Json:
    from tokengraft.pipeline.teacher.passages import Surprisal
    from tokengraft.pipeline.tokenizer.build import build_tokenizer

    workflow, settings = job.workflow, job.workflow.tokenizer
    source = job.inputs.folder("model", "tokenizer")
    adopted = job.inputs.folder("tokenizer.from", "tokenizer") if settings.origin else None
    texts = texts_of(job, settings.sample_mb)
    surprisal = Surprisal.load(job.parents["surprisal"]) if "surprisal" in job.parents else None
    retain_share, for_gguf = workflow.corpus.retain_share, "gguf" in workflow.export
    return build_tokenizer(
        source,
        adopted,
        texts,
        settings,
        job.out,
        retain_share,
        for_gguf,
        workflow.seed,
        surprisal,
        read_terms(job.inputs),
    )


def read_terms(inputs: Inputs) -> list[str]:
    from tokengraft.pipeline.corpus.readers.glossary import read_glossary

    named, encoding = inputs.workflow.tokenizer.words_file, inputs.workflow.corpus.encoding
    paths = expand(named, "tokenizer.words_file") if named else []
    return list(dict.fromkeys(term for path in paths for term in read_glossary(path, encoding)))
