"""Which modes can work on a tokenizer, and which suits the model: the one adviser behind `auto`, `audit` and the
warnings of a run that names its mode. Importing it needs neither torch nor transformers."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, extend_tokenizer, extension_base
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer
from tokengraft.pipeline.tokenizer.prune import least_size, prune_tokenizer, pruning_base
from tokengraft.pipeline.tokenizer.replace import carried_markers, initial_bpe, replace_tokenizer
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.tokenizer.statistics import saving
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MODES = {"replace": replace_tokenizer, "extend": extend_tokenizer, "prune": prune_tokenizer}
FORECAST_MB = 4
"""How much of the corpus the modes are tried on."""
WORTHWHILE_SAVING = 0.1
_KNOWN_BELOW_SAVING = 0.35
"""A tokenizer that a fresh one beats by less than this was trained on such text, and so was its model."""
# After `replace`, bits per byte move about a third of the way, in logarithms, from the source's to a bigram table's,
# and 3% more are lost. That is a line through the figures of docs/benchmarks.md.
_TOWARDS_TABLE, _ALWAYS_LOST = 1 / 3, 0.03
# `replace` also costs the other languages and some copying, so it must lose next to nothing on the corpus.
_BEARABLE_LOSS = 0.01


class Trial(TypedDict):
    """What a mode does on the corpus."""

    vocab_size: int
    saved: float
    loss: float | None
    """The rise in bits per byte that is expected, if the source scored the text."""
    bits_against_bigrams: NotRequired[float]


class Forecast(TypedDict):
    modes: dict[str, Trial]
    """Those that were tried."""
    best: str
    reason: str


def forecast(request: Request, may_prune: bool) -> Forecast:
    """For `auto`, its choice and that mode's trial. For `replace`, `best` is another mode if it does not suit."""
    if request.settings.mode == "auto":
        found = choose_mode(request, may_prune)
        if found["best"] not in found["modes"]:
            found["modes"][found["best"]] = _try_mode(request, found["best"])
        return found
    trial = _try_mode(request, "replace")
    objection = _warn_against_replacing(request, trial)
    best = "extend" if objection else "replace"
    return Forecast(modes={"replace": trial}, best=best, reason=objection or "it was asked for")


def choose_mode(request: Request, may_prune: bool = True) -> Forecast:
    """Only `extend` and `prune` keep the model's other languages, so `replace` is the last resort."""
    request.check_teachable()
    settings, trials, problems = request.settings, dict[str, Trial](), []

    def works(mode: str) -> bool:
        if mode not in settings.modes or (mode == "prune" and not may_prune):
            return False
        try:
            check_tokenizers(request.source, None, settings.in_mode(mode), request.for_gguf)
            if mode != "prune":  # no choice rests on what that would give
                trials[mode] = _try_mode(request, mode)
        except InputError as error:
            problems.append(error)
            return False
        return True

    def chosen(mode: str, reason: str) -> Forecast:
        return Forecast(modes=trials, best=mode, reason=reason)

    objection = _needs_its_tokens(request)
    if works("extend"):
        saved = max(trials["extend"]["saved"], 0)
        if saved < WORTHWHILE_SAVING and settings.size is None and works("prune"):
            return chosen("prune", f"new tokens would save only {saved:.0%}, so the gain to be had is a smaller model")
        return chosen("extend", objection or "it keeps all that the model knows")
    if problems and settings.size is None:
        log.warning("auto would extend, but cannot: %s", problems[0])
    if not objection and works("replace") and not (objection := _against_replacing(request, trials["replace"])):
        return chosen("replace", "the model hardly knows this text, and these settings rule out extend")
    if works("prune"):
        return chosen("prune", objection or "it alone fits this tokenizer and these settings")
    if problems:
        raise problems[0]
    raise InputError(
        f"These settings need mode replace, which auto does not choose, because {objection}. "
        "Remove the keys that ask for a new vocabulary, or set tokenizer.mode to replace."
    )


def describe_choice(request: Request) -> str:
    """What `choose_mode` will choose, as far as that is known before the corpus is read."""
    source, settings = request.source, request.settings
    modes = usable_modes(settings.modes, source, None, settings, request.for_gguf)
    if "extend" in modes and settings.size is None:
        saves = f" if new tokens save {WORTHWHILE_SAVING:.0%} of the corpus's, and otherwise prune"
        return f"extend{saves if 'prune' in modes else ''}, sized so that the result passes its checks"
    if "extend" in modes:
        return f"extend, because tokenizer.vocab_size is above the source's {len(source):,}"
    otherwise = "prune" if "prune" in modes else "none, unless you name one"
    if _needs_its_tokens(request):
        return f"{otherwise}, because these settings rule out extend, and this model needs its own tokens"
    return f"replace if the model hardly knows the corpus's language, and otherwise {otherwise}"


def _try_mode(request: Request, mode: str) -> Trial:
    settings, texts = request.settings.in_mode(mode), request.texts
    built = MODES[mode](
        replace(request, settings=settings, surprisal=request.surprisal if settings.weighs_merge_costs else None)
    )
    saved = round(saving(request.source, built.target, texts.validation), 3)
    trial = Trial(vocab_size=len(built.target), saved=saved, loss=None)
    if mode == "extend" and built.trade:
        trial["loss"] = built.trade["chosen"]["loss"]
    elif mode == "replace" and request.surprisal and (passages := request.surprisal.held_out):
        from tokengraft.pipeline.data.bigrams import bigram_nats

        own = sum(float(passage.bits.sum()) for passage in passages)
        table = sum(bigram_nats(built.target, texts.train, [passage.text for passage in passages])) / math.log(2)
        trial["loss"] = round((1 + _ALWAYS_LOST) * (table / own) ** _TOWARDS_TABLE - 1, 3)
        trial["bits_against_bigrams"] = round(own / table, 3)
    return trial


def warn_if_unsuitable(request: Request, target: Vocabulary) -> None:
    """Of a finished tokenizer."""
    settings = request.settings
    if settings.mode == "prune" or settings.only_listed or settings.max_loss is not None:
        return
    saved = saving(request.source, target, request.texts.validation)
    if saved < WORTHWHILE_SAVING:
        log.warning(
            "The new tokenizer saves %.0f%% of the tokens, which is seldom worth the quality that new embeddings cost. "
            "For a smaller model with its own embeddings, set tokenizer.mode to prune.",
            100 * max(saved, 0),
        )
    if settings.mode == "replace" and settings.size:  # with no size, the forecast has spoken
        _warn_against_replacing(request, Trial(vocab_size=len(target), saved=saved, loss=None))


def _warn_against_replacing(request: Request, trial: Trial) -> str | None:
    if objection := _against_replacing(request, trial):
        log.warning("replace does not suit this model: %s. Set tokenizer.mode to auto.", objection)
    return objection


def _against_replacing(request: Request, trial: Trial) -> str | None:
    if reason := _needs_its_tokens(request):
        return reason
    if trial["loss"] is None:
        is_known = trial["saved"] < _KNOWN_BELOW_SAVING
        return "the tokenizer has many of this text's words, so the model likely knows it" if is_known else None
    measured = f"it needs {trial['bits_against_bigrams']:.0%} of the bits that a table of token pairs does"
    return f"the model knows some of this language ({measured})" if trial["loss"] > _BEARABLE_LOSS else None


def _needs_its_tokens(request: Request) -> str | None:
    """Why the model should keep its vocabulary, whatever the corpus."""
    if request.kind == "causal" and request.source.is_chat:
        return "this is a chat model, which needs the tokens that it was tuned on"
    if request.kind not in LANGUAGE_MODELS:
        return "the model must go on giving the same outputs, which its own tokens do best"
    return None


def usable_modes(
    modes: Sequence[str], source: Vocabulary, adopted: Vocabulary | None, settings: TokenizerSettings, for_gguf: bool
) -> list[str]:
    """Those that `check_tokenizers` lets pass. If it lets none, the first one's refusal is raised."""
    refusals = {}
    for mode in modes:
        try:
            check_tokenizers(source, adopted, settings.in_mode(mode), for_gguf)
        except InputError as error:
            refusals[mode] = error
    if len(refusals) == len(modes):
        raise refusals[modes[0]]
    return [mode for mode in modes if mode not in refusals]


def check_tokenizers(
    source: Vocabulary, adopted: Vocabulary | None, settings: TokenizerSettings, for_gguf: bool
) -> None:
    """Raises InputError if the settings cannot work on these tokenizers. Each mode relies on it."""
    if (kind := source.translator_class) and settings.mode not in ("extend", "prune"):
        raise InputError(
            f"A {kind} cannot hold the tokens of mode {settings.mode}; set tokenizer.mode to extend or prune."
        )
    if source.written < len(source):
        raise InputError("This model has read-only tokens, so it cannot teach; run on the model that it was made from.")
    if settings.mode in ("extend", "prune") and source.family not in EXTENDABLE:
        raise InputError(
            f"tokenizer.mode {settings.mode} cannot work on this model's {source.family} tokenizer, only on "
            f"{' or '.join(EXTENDABLE)}; set it to replace."
        )
    if settings.mode == "replace":
        start = initial_bpe(source, choose_pretokenizer(source, settings.pretokenizer))
    elif settings.mode == "extend":
        if source.family != "byte-level BPE" and (
            settings.supertokens or settings.pretokenizer not in ("auto", "source")
        ):
            key = "supertokens" if settings.supertokens else "pretokenizer"
            raise InputError(
                f"tokenizer.{key} cannot change how {source.family} cuts text in mode extend; "
                "remove it, or set tokenizer.mode to replace."
            )
        start = extension_base(source, settings.pretokenizer)
    elif settings.mode == "prune":
        start = pruning_base(source)
    else:
        start = adopted or source
    if settings.size is not None:
        _check_size(source, start, settings, settings.size)
    if for_gguf:
        _check_gguf(start, settings)


def _check_size(source: Vocabulary, start: Vocabulary, settings: TokenizerSettings, size: int) -> None:
    mode, example = settings.mode, ""
    if mode == "replace":
        markers = len(carried_markers(source))
        least, reason = 256 + markers, f"256 bytes and {markers} special tokens must fit"
    elif mode == "extend":
        least, example = max(len(start), len(source) + 1), f", such as {len(source) + 4096}"
        reason = f"it counts the source's {len(source)} tokens and the {len(start) - len(source)} bytes that those lack"
    else:
        least = least_size(start, settings.keep_characters)
        reason = f"pruning must keep {least} special tokens, bytes and single characters to lose no text"
    if size < least:
        raise InputError(f"tokenizer.vocab_size is {size}, but {reason}; set it to {least} or more{example}.")
    if mode == "prune" and size > len(source):
        raise InputError(
            f"tokenizer.vocab_size is {size}, but the source has only {len(source)} tokens to prune; "
            "lower it, or set tokenizer.mode to extend."
        )


def _check_gguf(start: Vocabulary, settings: TokenizerSettings) -> None:
    if settings.supertokens:
        cause, fix = "supertokens", "turn tokenizer.supertokens off"
    elif settings.words_file:
        cause, fix = "a glossary's terms", "list plain words in tokenizer.words instead"
    elif settings.algorithm != "bpe":
        cause, fix = f"a new {settings.algorithm} tokenizer", "set tokenizer.algorithm to bpe"
    elif llama_cpp_pretokenizer(start.definition) or (settings.mode, settings.pretokenizer) == ("replace", "auto"):
        return
    elif settings.pretokenizer != "auto":
        cause, fix = f"tokenizer.pretokenizer {settings.pretokenizer} here", "set it to auto or qwen35"
    else:
        cause, fix = f"this {start.family} tokenizer in mode {settings.mode}", "set tokenizer.mode to replace"
    raise InputError(f"export names gguf, but llama.cpp has no pre-tokenizer for {cause}; {fix}, or drop gguf.")
