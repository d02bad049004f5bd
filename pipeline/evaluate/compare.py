"""Models' scores side by side, with what changed against the source, and the bigram floor."""

import logging
from collections.abc import Sequence

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.evaluate.bigram import bigram_costs
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_FORGETTING = 1.25
_ACCEPTABLE_LOSS = 0.1


def compare_scores(
    scores: dict[str, Json],
    target: Vocabulary,
    texts: CorpusSample,
    test: Sequence[str],
    retain: Sequence[str],
    count: int | str,
    tokenizer: TokenizerSettings,
) -> Json:
    """`scores` holds `source`, `init` and `trained`, and perhaps `control`; `count` is eval.passages."""
    metrics = {name: _against(own, scores["source"]) for name, own in scores.items()}
    metrics["bigram"] = bigram_costs(target, texts.train, choose_passages(test, count)).summary("bits_per_byte")
    if retain:
        floor = bigram_costs(target, texts.retain, choose_passages(retain, count))
        metrics["bigram"]["retain"] = floor.summary("bits_per_byte")
    for scored, learned, cause in (
        (test, texts.retain, "corpus.retain holds test"),
        (retain, texts.train, "The corpus holds retained test"),
    ):
        if leaked := len(set(scored) & set(learned)):
            log.warning("%s documents (%d), which flatters their score; remove them from one side.", cause, leaked)
    if tokenizer.max_loss is None:
        _warn_if_much_worse(metrics, tokenizer)
    else:
        metrics["budget"] = _check_budget(metrics, tokenizer.max_loss)
    _warn_of_losses(metrics)
    return metrics


def _loss(own: Json, source: Json) -> float:
    return own["bits_per_byte"] / source["bits_per_byte"] - 1


def _warn_if_much_worse(metrics: Json, tokenizer: TokenizerSettings) -> None:
    """A masked model's score favours shorter tokens, so it says nothing of the kind."""
    loss = _loss(metrics["trained"], metrics["source"])
    if loss <= _ACCEPTABLE_LOSS or metrics["source"].get("masked"):
        return
    if tokenizer.mode != "extend":
        mend = "use `extend`, which adds only the tokens that cost the model little"
    elif tokenizer.read_only:
        mend = "lower tokenizer.vocab_size"
    elif tokenizer.is_priced:
        mend = "set tokenizer.max_loss to add only the tokens that cost the model little"
    else:
        mend = "list fewer tokenizer.words"
    log.warning(
        "The result predicts the test text %.0f%% worse than the source. Raise train.tokens, or %s.", 100 * loss, mend
    )


def _check_budget(metrics: Json, max_loss: float) -> Json:
    source, result = metrics["source"], metrics["trained"]
    losses = {"test": _loss(result, source)}
    if result.get("validation"):
        losses = {"validation": _loss(result["validation"], source["validation"])} | losses
    if missed := [f"{loss:.1%} worse on {split} text" for split, loss in losses.items() if loss > max_loss]:
        log.warning(
            "tokenizer.max_loss (%.1f%%) was missed: the result is %s. Raise train.tokens, or lower max_loss.",
            *(100 * max_loss, " and ".join(missed)),
        )
    return {"max_loss": max_loss, "kept": not missed} | {split: round(loss, 4) for split, loss in losses.items()}


def _against(own: Json, source: Json) -> Json:
    compared = {key: value for key, value in own.items() if key != "costs"}
    compared |= Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
    compared["perplexity_ratio"] = round(own["perplexity"] / source["perplexity"], 3)
    compared |= {part: _against(own[part], source[part]) for part in ("retain", "validation") if own.get(part)}
    if "languages" in own:
        compared["languages"] = {
            name: _against(part, source["languages"][name]) for name, part in own["languages"].items()
        }
    return compared


def _warn_of_losses(metrics: Json) -> None:
    source, result, floor = metrics["source"], metrics["trained"], metrics["bigram"]["bits_per_byte"]
    if result["bits_per_byte"] > floor and not result.get("masked"):
        log.warning(
            "The result (%.3f bits per byte) does not beat a bigram table (%.3f); more train.tokens may mend that.",
            result["bits_per_byte"],
            floor,
        )
    if result["retain"] and result["retain"]["bits_per_byte"] > _FORGETTING * source["retain"]["bits_per_byte"]:
        log.warning(
            "Retained text went from %.3f to %.3f bits per byte; a larger corpus.retain_share or `extend` keeps more.",
            source["retain"]["bits_per_byte"],
            result["retain"]["bits_per_byte"],
        )
