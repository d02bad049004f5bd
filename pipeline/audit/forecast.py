"""What a mode would save and lose on a corpus, and which mode suits the model."""

import logging
from dataclasses import replace

import numpy as np

from tokengraft.pipeline.audit.advice import KEEPS_ALL, needs_its_tokens
from tokengraft.pipeline.data.bigrams import bigram_nats
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.build import MODES
from tokengraft.pipeline.tokenizer.mixture import check_teachable
from tokengraft.pipeline.tokenizer.plan import check_tokenizers
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.tokenizer.statistics import KNOWN_BELOW_SAVING, WORTHWHILE_SAVING, saving

log = logging.getLogger(__name__)

# After `replace`, bits per byte move about a third of the way, in logarithms, from the source's to a bigram table's,
# and 3% more are lost. That is a line through the figures of docs/benchmarks.md.
_TOWARDS_TABLE, _ALWAYS_LOST = 1 / 3, 0.03
# `replace` also costs the other languages and some copying, so it must lose next to nothing on the corpus.
_BEARABLE_LOSS = 0.01


def forecast(request: Request, may_prune: bool) -> Json:
    """`modes` holds the modes that were tried, `best` the one to choose, and `reason` says why.

    For a run that names `replace`, `best` is another mode only if `replace` would ruin what the model knows.
    """
    trials: Json = {}
    if request.settings.mode == "auto":
        check_teachable(request.source, request.kind, request.texts.train)
        best, reason = _choose(request, trials, may_prune)
    else:
        trials["replace"] = _trial(request, "replace")
        objection = _against_replacing(request, trials["replace"])
        best, reason = ("extend", objection) if objection else ("replace", "it was asked for")
    return {"modes": trials, "best": best, "reason": reason}


def _choose(request: Request, trials: Json, may_prune: bool) -> tuple[str, str]:
    """Only `extend` and `prune` keep the model's other languages, so `replace` is the last resort."""
    problems = []

    def works(mode: str) -> bool:
        if mode in request.settings.modes and (may_prune or mode != "prune"):
            try:
                trials[mode] = _trial(request, mode)
            except InputError as error:
                problems.append(error)
        return mode in trials

    if works("extend"):
        if (
            (saved := trials["extend"]["saved"]) < WORTHWHILE_SAVING
            and request.settings.size is None
            and works("prune")
        ):
            return "prune", f"new tokens would save only {max(saved, 0):.0%}, so the gain to be had is a smaller model"
        return "extend", needs_its_tokens(request.source, request.kind) or KEEPS_ALL
    if problems and request.settings.size is None:
        log.warning("auto would extend, but cannot: %s", problems[0])
    objection = needs_its_tokens(request.source, request.kind)
    if not objection and works("replace") and not (objection := _against_replacing(request, trials["replace"])):
        return "replace", "the model hardly knows this text, and these settings rule out extend"
    if works("prune"):
        return "prune", objection or "it alone fits this tokenizer and these settings"
    if problems:
        raise problems[0]
    raise InputError(
        f"These settings need mode replace, which auto does not choose, because {objection}. "
        "Remove the keys that ask for a new vocabulary, or set tokenizer.mode to replace."
    )


def _against_replacing(request: Request, trial: Json) -> str | None:
    if reason := needs_its_tokens(request.source, request.kind):
        return reason
    if trial["loss"] is None:
        is_known = trial["saved"] < KNOWN_BELOW_SAVING
        return "the tokenizer has many of this text's words, so the model likely knows it" if is_known else None
    measured = f"it needs {trial['bits_against_bigrams']:.0%} of the bits that a table of token pairs does"
    return f"the model knows some of this language ({measured})" if trial["loss"] > _BEARABLE_LOSS else None


def _trial(request: Request, mode: str) -> Json:
    settings, source = request.settings.in_mode(mode), request.source
    check_tokenizers(source, None, settings, request.for_gguf)
    built = MODES[mode](
        replace(request, settings=settings, surprisal=request.surprisal if settings.is_priced else None)
    )
    trial = {"vocab_size": len(built.target), "saved": round(saving(source, built.target, request.texts.validation), 3)}
    if mode == "extend" and built.trade:
        return trial | {"loss": built.trade["chosen"]["loss"]}
    if mode == "replace" and request.surprisal and (passages := request.surprisal.held_out):
        own = sum(float(passage.bits.sum()) for passage in passages)
        table = sum(bigram_nats(built.target, request.texts.train, [one.text for one in passages])) / np.log(2)
        loss = (1 + _ALWAYS_LOST) * (table / own) ** _TOWARDS_TABLE - 1
        return trial | {"loss": round(float(loss), 3), "bits_against_bigrams": round(float(own / table), 3)}
    return trial | {"loss": None}
