"""The `tokenizer` stage, the forecast before it, and the contexts of listed terms."""

import logging
from dataclasses import replace
from functools import partial

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.corpus import CONTEXTS, Text, source_of, texts_of, weights_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Need, Step
from tokengraft.tasks.store.artifacts import REPORT

log = logging.getLogger(__name__)

# The `tokenizer` stage.

TOKENIZER = ("tokenizer*.json", "chat_template*")
_PRICED_FROM_MB = 32


def tokenizer_step(inputs: Inputs, text: Text) -> Step:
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
        settings=settings | weights_of(inputs) | {"export.gguf": inputs.workflow.for_llama_cpp},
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
    retain_share, for_gguf = workflow.corpus.retain_share, workflow.for_llama_cpp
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


# The step that tries the modes before any long work: what a run will save and lose, and what `auto` chooses.

_SAMPLE_MB = 4
_TRIAL_TOKENS = 4096


def forecast_step(inputs: Inputs, text: Text) -> Step | None:
    """None where the user has already chosen a mode or a size, or other keys that allow only one mode."""
    asked = _asked(inputs)
    if not (asked.needs_forecast if inputs.is_auto else asked.mode == "replace" and asked.size is None):
        return None
    settings = inputs.select("tokenizer", "precision", "seed", without=("tokenizer.words_file",)) | weights_of(inputs)
    settings |= inputs.select("corpus.retain_share") | {"may_prune": not _trains_only_new_rows(inputs)}
    parents = text.needs("corpus")
    # A `replace` with text to retain has no need of the weights before `init`, and a forecast gives it none.
    if text.start and (inputs.is_auto or not inputs.workflow.corpus.retain):
        tokens = asked.priced_tokens if inputs.is_auto or asked.is_priced else min(_TRIAL_TOKENS, asked.priced_tokens)
        parents["surprisal"] = needs_surprisal(inputs, text, tokens)
    return Step(
        "forecast",
        "tokenizer",
        _forecast,
        version=6,
        settings=settings | {"tokenizer.mode": asked.mode, "export.gguf": inputs.workflow.for_llama_cpp},
        inputs=inputs.fingerprint("model", "tokenizer.words_file"),
        parents=parents,
    )


def _trains_only_new_rows(inputs: Inputs) -> bool:
    return bool(inputs.workflow.train.tokens) and inputs.workflow.train.rows == "new"


def _asked(inputs: Inputs) -> TokenizerSettings:
    return inputs.workflow.tokenizer.in_mode("auto") if inputs.is_auto else inputs.workflow.tokenizer


def _forecast(job: Job) -> Json:
    from tokengraft.pipeline.audit.forecast import forecast
    from tokengraft.pipeline.teacher.passages import Surprisal
    from tokengraft.pipeline.tokenizer.build import request_for

    workflow, settings = job.workflow, _asked(job.inputs)
    texts = texts_of(job, min(_SAMPLE_MB, settings.sample_mb))
    surprisal = Surprisal.load(job.parents["surprisal"]) if "surprisal" in job.parents else None
    folder, for_gguf = job.inputs.folder("model", "tokenizer"), workflow.for_llama_cpp
    share, terms = workflow.corpus.retain_share, read_terms(job.inputs)
    request = request_for(folder, texts, settings, share, for_gguf, workflow.seed, surprisal, terms)
    report = forecast(request, may_prune=not _trains_only_new_rows(job.inputs))
    if not job.inputs.is_auto and report["best"] != settings.mode:
        log.warning("replace does not suit this model: %s. Set tokenizer.mode to auto.", report["reason"])
    return report | {"source_size": len(request.source)}


# The step that gathers sentences around listed terms, for `init` and `train` to learn from.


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
    from tokengraft.pipeline.model.generation import TextGenerator
    from tokengraft.pipeline.teacher.generate import gather_contexts
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder, workflow = job.parents["tokenizer"], job.workflow
    terms = [one["term"] for one in read_json(folder / REPORT)["terms"] if one["fate"] == "new token"]
    decoder = (lambda: TextGenerator(*source_of(job), workflow.seed)) if "start" in job.parents else None
    contexts, made = gather_contexts(
        load_vocabulary(folder), terms, texts_of(job, workflow.tokenizer.sample_mb), decoder
    )
    write_json(job.out / CONTEXTS, {"contexts": contexts})
    return {"contexts": len(contexts), "made_up": made}
