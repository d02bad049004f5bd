"""The step that tries the modes before any long work: what a run will save and lose, and what `auto` chooses."""

import logging

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.stages.tokenizer import needs_surprisal, read_terms
from tokengraft.tasks.step import Job, Step

log = logging.getLogger(__name__)

_SAMPLE_MB = 4
_TRIAL_TOKENS = 4096


def step(inputs: Inputs, text: Text) -> Step | None:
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
        settings=settings | {"tokenizer.mode": asked.mode, "export.gguf": "gguf" in inputs.workflow.export},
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
    folder, for_gguf = job.inputs.folder("model", "tokenizer"), "gguf" in workflow.export
    share, terms = workflow.corpus.retain_share, read_terms(job.inputs)
    request = request_for(folder, texts, settings, share, for_gguf, workflow.seed, surprisal, terms)
    report = forecast(request, may_prune=not _trains_only_new_rows(job.inputs))
    if not job.inputs.is_auto and report["best"] != settings.mode:
        log.warning("replace does not suit this model: %s. Set tokenizer.mode to auto.", report["reason"])
    return report | {"source_size": len(request.source)}
