"""The `tokenizer` stage, the forecast before it, and the contexts of listed terms."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.corpus import CONTEXTS, TextSteps, model_of, texts_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.steps.translation import languages_of, tables_of
from tokengraft.tasks.store.artifacts import REPORT

if TYPE_CHECKING:
    from tokengraft.pipeline.tokenizer.request import Request

TOKENIZER = ("tokenizer*.json", "chat_template*", "*.spm", "sentencepiece.bpe.model", "vocab.json")
_SURPRISAL_SAMPLE_MB = 32
_FORECAST_TOKENS = 4096


def tokenizer_step(inputs: Inputs, text: TextSteps) -> Step:
    parents = text.parents("corpus", "retain") | text.of_translation
    if (asked := inputs.workflow.tokenizer).weighs_merge_costs and text.start:
        parents["surprisal"] = _surprisal_parent(inputs, text, asked.priced_tokens)
    settings = _settings(inputs, without=("tokenizer.from", "tokenizer.words_file"))
    settings |= inputs.select("init.untie") if asked.plans_for_speed else {}
    read = inputs.fingerprint("model.tokenizer", "tokenizer.from.tokenizer", "tokenizer.words_file")
    build = partial(_build, loss_scale=inputs.retries.loss_scale)
    return Step("tokenizer", "tokenizer", build, settings, read, parents, version=18)


def tokenizer_parent(target: Step) -> dict[str, Parent]:
    return {"tokenizer": Parent(target, TOKENIZER)}


def forecast_step(inputs: Inputs, text: TextSteps) -> Step | None:
    """Tries the modes before any long work: what a run will save and lose, and what `auto` chooses.

    None where the user has already chosen a mode or a size, or other keys that allow only one mode.
    """
    workflow = inputs.workflow
    asked = workflow.tokenizer.in_mode("auto") if inputs.is_auto else workflow.tokenizer
    if not (asked.needs_forecast if inputs.is_auto else asked.mode == "replace" and asked.size is None):
        return None
    parents = text.parents("corpus") | text.of_translation
    # A `replace` with text to retain has no need of the weights before `init`, and a forecast gives it none.
    if text.start and (inputs.is_auto or not workflow.corpus.retain):
        most = asked.priced_tokens
        tokens = most if inputs.is_auto or asked.weighs_merge_costs else min(_FORECAST_TOKENS, most)
        parents["surprisal"] = _surprisal_parent(inputs, text, tokens)
    settings = _settings(inputs, "precision", without=("tokenizer.words_file",)) | {"tokenizer.mode": asked.mode}
    build = partial(_forecast, may_prune=not (workflow.train.tokens and workflow.train.rows == "new"))
    return Step(
        "forecast",
        "tokenizer",
        build,
        settings,
        inputs.fingerprint("model", "tokenizer.words_file"),
        parents,
        version=9,
    )


def with_contexts(inputs: Inputs, text: TextSteps, target: Step) -> TextSteps:
    """With a step that gathers sentences around listed terms, for `init` and `train` to learn from."""
    if not (inputs.workflow.tokenizer.words_file or inputs.workflow.tokenizer.only_listed):
        return text
    settings = inputs.select("tokenizer.sample_mb", "precision", "seed") | inputs.language_weights
    parents = {"tokenizer": Parent(target, (*TOKENIZER, REPORT))} | text.parents("corpus", "start")
    step = Step("contexts", "tokenizer", _gather_contexts, settings, inputs.fingerprint("model"), parents, version=2)
    return replace(text, contexts=step)


def read_terms(workflow: Workflow) -> list[str]:
    from tokengraft.pipeline.corpus.readers.glossary import read_glossary

    paths = expand(named, "tokenizer.words_file") if (named := workflow.tokenizer.words_file) else []
    return list(dict.fromkeys(term for path in paths for term in read_glossary(path, workflow.corpus.encoding)))


def _settings(inputs: Inputs, *more: str, without: tuple[str, ...]) -> Json:
    """`without` has the names of files, whose content is among the inputs."""
    settings = inputs.select("tokenizer", "corpus.retain_share", "seed", *more, without=without)
    return settings | inputs.language_weights | {"export.gguf": inputs.workflow.for_llama_cpp}


def _surprisal_parent(inputs: Inputs, text: TextSteps, tokens: int) -> Parent:
    tokens = min(tokens, _FORECAST_TOKENS) if inputs.workflow.tokenizer.is_filled_by_frequency else tokens
    settings = {"tokenizer.priced_tokens": tokens} | inputs.select("precision") | inputs.language_weights
    read, parents = inputs.fingerprint("model"), text.parents("corpus", "start")
    return Parent(
        Step("surprisal", "tokenizer", _measure_surprisal, settings, read, parents, version=2), ("surprisal.json",)
    )


def _measure_surprisal(job: Job) -> Json:
    from tokengraft.pipeline.teacher.surprisal import measure_surprisal

    texts, tokens = texts_of(job, _SURPRISAL_SAMPLE_MB), job.workflow.tokenizer.priced_tokens
    surprisal = measure_surprisal(*model_of(job), texts, tokens)
    surprisal.save(job.out)
    return {"passages": len(surprisal.choosing), "held_out_passages": len(surprisal.held_out)}


def _build(job: Job, loss_scale: float) -> Json:
    from tokengraft.pipeline.tokenizer.build import build_tokenizer

    settings, source = job.workflow.tokenizer, job.folder("model", "tokenizer")
    adopted = job.folder("tokenizer.from", "tokenizer") if settings.origin else None
    return build_tokenizer(replace(_request(job, settings.sample_mb), loss_scale=loss_scale), source, adopted, job.out)


def _forecast(job: Job, may_prune: bool) -> Json:
    from tokengraft.pipeline.tokenizer.modes import FORECAST_MB, forecast

    request = _request(job, min(FORECAST_MB, job.workflow.tokenizer.sample_mb))
    return {**forecast(request, may_prune), "source_size": len(request.source)}


def _request(job: Job, sample_mb: float) -> "Request":
    from tokengraft.pipeline.teacher.passages import Surprisal
    from tokengraft.pipeline.tokenizer.request import Request
    from tokengraft.pipeline.tokenizer.translators import for_translation

    request = Request.of(
        job.folder("model", "tokenizer"),
        texts_of(job, sample_mb),
        job.workflow.tokenizer,
        job.workflow.seed,
        retain_share=job.workflow.corpus.retain_share,
        for_gguf=job.step.settings["export.gguf"],
        surprisal=Surprisal.load(job.parents["surprisal"]) if "surprisal" in job.parents else None,
        terms=read_terms(job.workflow),
        may_untie=job.step.settings.get("init.untie", True),
    )
    return for_translation(request, languages, tables_of(job)) if (languages := languages_of(job)) else request


def _gather_contexts(job: Job) -> Json:
    from tokengraft.pipeline.model.generation import TextGenerator
    from tokengraft.pipeline.teacher.generate import gather_contexts
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder, texts = job.parents["tokenizer"], texts_of(job, job.workflow.tokenizer.sample_mb)
    terms = [one["term"] for one in read_json(folder / REPORT)["terms"] if one["fate"] == "new token"]
    generator = (lambda: TextGenerator(*model_of(job), job.workflow.seed)) if "start" in job.parents else None
    contexts, made = gather_contexts(load_vocabulary(folder), terms, texts, generator)
    write_json(job.out / CONTEXTS, {"contexts": contexts})
    return {"contexts": len(contexts), "made_up": made}
