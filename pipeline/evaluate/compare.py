"""Models' scores side by side, with what changed against the source, and the bigram floor."""

import logging
from collections.abc import Sequence

from tokengraft.pipeline.corpus.texts import Texts
from tokengraft.pipeline.evaluate.bigram import bigram_costs
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.json_files import Json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_FORGETTING = 1.25


def compare_scores(
    scores: dict[str, Json],
    target: Vocabulary,
    texts: Texts,
    test: Sequence[str],
    retain: Sequence[str],
    count: int | str,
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
    _warn_of_losses(metrics)
    return metrics


def _against(own: Json, source: Json) -> Json:
    compared = {key: value for key, value in own.items() if key != "costs"}
    compared |= Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
    compared["perplexity_ratio"] = round(own["perplexity"] / source["perplexity"], 3)
    if own.get("retain"):
        compared["retain"] = _against(own["retain"], source["retain"])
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
