"""Is a transplant worth it? A quick trial of `replace` and `extend` on the user's text decides."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, extension_base, with_characters
from tokengraft.pipeline.tokenizer.grow import grow
from tokengraft.pipeline.tokenizer.mixture import Mixture, size_in_bytes, why_unteachable, within_budget
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer, cuts_at_marks
from tokengraft.pipeline.tokenizer.replace import initial_bpe
from tokengraft.pipeline.tokenizer.statistics import KNOWN_BELOW_SAVING, WORTHWHILE_SAVING, bytes_per_token
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_TRIAL_BYTES = 500_000
_FEWEST_BYTES = 2000
_PIECE_CHARACTERS = 4000
KEEPS_ALL = "it keeps all that the model knows"
NEW_TOKENS = {"replace": 8192, "extend": 4096}


def split_for_trial(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Nine tenths to learn from, and the last to judge by."""
    sample = within_budget(texts, _TRIAL_BYTES)
    step = max(1, min(_PIECE_CHARACTERS, sum(map(len, sample)) // 10))
    pieces = [text[start : start + step] for text in sample for start in range(0, len(text), step)]
    ends = np.cumsum([len(piece) for piece in pieces])
    cut = int(np.searchsorted(ends, 0.9 * ends[-1]))
    return pieces[:cut], pieces[cut:]


def extension_start(source: Vocabulary, train: Sequence[str]) -> Vocabulary:
    base = extension_base(source, "marks" if cuts_at_marks(source, train) else "auto")
    return with_characters(base, train, 2, NEW_TOKENS["extend"] // 2)


def try_transplants(source: Vocabulary, texts: Sequence[str]) -> Json:
    """The share of tokens that each mode saves."""
    if size_in_bytes(texts) < _FEWEST_BYTES:
        return {}
    train, held_out = split_for_trial(texts)
    starts = {"replace": initial_bpe(source, choose_pretokenizer(source, "auto"))}
    if source.family in EXTENDABLE:
        starts["extend"] = extension_start(source, train)
    before = bytes_per_token(source, held_out)
    trials = {}
    for mode, start in starts.items():
        target = grow(start, Mixture([train]), NEW_TOKENS[mode] + (len(source) if mode == "extend" else 0))
        after = bytes_per_token(target, held_out)
        trials[mode] = {
            "vocab_size": len(target),
            "bytes_per_token": round(after, 3),
            "saving": round(1 - before / after, 3),
        }
    return trials


def needs_its_tokens(source: Vocabulary, kind: str) -> str | None:
    """Why the model should keep its vocabulary, whatever the corpus."""
    if kind == "causal" and source.is_chat:
        return "this is a chat model, which needs the tokens that it was tuned on"
    if kind not in ("causal", "masked"):
        return "the model must go on giving the same outputs, which its own tokens do best"
    return None


def recommend(source: Vocabulary, kind: str, texts: Sequence[str], trials: Json) -> Json:
    """`mode` is None where no transplant is advised, or nothing can be said."""
    if reason := why_unteachable(source, kind, texts):
        return {"mode": None, "text": reason}
    is_chat = kind == "causal" and source.is_chat
    can_extend = source.family in EXTENDABLE
    if not trials:
        ask = "Give --corpus with a few pages of your text to see what a transplant would save."
        if is_chat and can_extend:
            return {"mode": "extend", "text": f"For a chat model use extend, which keeps what it was tuned on. {ask}"}
        return {"mode": None, "text": ask}
    best = max(trial["saving"] for trial in trials.values())
    if best < WORTHWHILE_SAVING:
        return {
            "mode": None,
            "text": f"A transplant is not worth it for speed: it saves {max(best, 0):.0%} of the tokens on this text. "
            "Use extend for particular words, or prune for a smaller model.",
        }
    mode = "extend" if can_extend else "replace"
    reason = (needs_its_tokens(source, kind) or KEEPS_ALL) if can_extend else f"{source.family} cannot be extended"
    text = f"Use {mode}: {reason}. In a quick trial it saved {trials[mode]['saving']:.0%} of the tokens."
    if can_extend and not needs_its_tokens(source, kind) and trials["replace"]["saving"] >= KNOWN_BELOW_SAVING:
        text += f" If no other language matters, replace saves {trials['replace']['saving']:.0%} with a smaller model."
    if mode == "extend" and cuts_at_marks(source, texts):
        text += " That needs tokenizer.pretokenizer: marks, because the source cuts words at combining marks."
    return {"mode": mode, "text": text}
