"""What each mode would save and lose on a corpus, and which of them suits the model."""

from dataclasses import replace

import numpy as np

from tokengraft.pipeline.data.bigrams import bigram_nats
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.build import MODES
from tokengraft.pipeline.tokenizer.plan import check_tokenizers
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.tokenizer.statistics import KNOWN_BELOW_SAVING, WORTHWHILE_SAVING, saving
from tokengraft.pipeline.tokenizer.unknown import check_teachable

# After `replace`, bits per byte move about a third of the way, in logarithms, from the source's to a bigram table's,
# and 3% more are lost. That is a line through the figures of docs/benchmarks.md.
_TOWARDS_TABLE, _ALWAYS_LOST = 1 / 3, 0.03
# `replace` also costs the other languages and some copying, so it must lose next to nothing on the corpus.
_BEARABLE_LOSS = 0.01


def forecast(request: Request, may_prune: bool) -> Json:
    """`modes` holds a trial of each mode that the settings allow, `best` the one to choose, and `reason` says why."""
    if request.settings.mode == "auto":
        check_teachable(request.source, request.kind, request.texts.train)
    trials: Json = {}
    problems = []
    for mode in request.settings.modes:
        saves = "extend" in trials and max(one["saved"] for one in trials.values()) >= WORTHWHILE_SAVING
        if mode == "prune" and trials and (saves or not may_prune):
            break
        try:
            trials[mode] = _trial(request, mode)
        except InputError as error:
            if mode == request.settings.mode:
                raise
            problems.append(error)
    if not trials:
        raise problems[0]
    best, reason = _choose(request, trials)
    return {"modes": trials, "best": best, "reason": reason}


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


def _choose(request: Request, trials: Json) -> tuple[str, str]:
    if len(trials) == 1:
        return next(iter(trials)), "it alone fits this tokenizer and these settings"
    most, fresh = max(one["saved"] for one in trials.values()), trials.get("replace")
    if most < WORTHWHILE_SAVING and "prune" in trials:
        return "prune", f"new tokens would save only {max(most, 0):.0%}, so the gain to be had is a smaller model"
    keeping = "extend" if "extend" in trials else "prune"  # a size below the source's rules out the first
    if not fresh:
        return keeping, "it saves the most of the modes that fit these settings"
    if request.kind == "causal" and request.source.options.get("chat_template"):
        return keeping, f"this is a chat model, and {keeping} keeps tokens that it was tuned on"
    if request.kind not in ("causal", "masked"):
        return keeping, "the model must go on giving the same outputs, which its own tokens do best"
    if fresh["loss"] is None:
        if fresh["saved"] < KNOWN_BELOW_SAVING:
            return keeping, "the tokenizer has many of this text's words, so the model likely knows it"
        return "replace", "the tokenizer has few of this text's words"
    measured = f"it needs {fresh['bits_against_bigrams']:.0%} of the bits that a table of token pairs does"
    if fresh["loss"] > _BEARABLE_LOSS:
        return keeping, f"the model knows some of this language ({measured}), and {keeping} keeps what it knows"
    return "replace", f"the model hardly knows this text ({measured}), so its tokens are little loss"
