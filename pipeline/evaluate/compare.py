"""Models' scores side by side, with what changed against the source."""

import logging

from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.json_files import Json

log = logging.getLogger(__name__)

_FORGETTING = 1.25


def compare_scores(scores: dict[str, Json], floor: Costs, retain_floor: Costs) -> Json:
    """`scores` holds `source`, `init` and `trained`, and perhaps `control`."""
    source = scores["source"]
    metrics = {
        name: _against(own, source) | {"retain": _against(own["retain"], source["retain"])}
        for name, own in scores.items()
    }
    metrics["bigram"] = floor.summary("bits_per_byte") | {"retain": retain_floor.summary("bits_per_byte")}
    result = metrics["trained"]
    if result["bits_per_byte"] > floor.bits_per_byte:
        log.warning(
            "The result (%.3f bits per byte) does not beat a bigram table (%.3f); more train.tokens may mend that.",
            result["bits_per_byte"],
            floor.bits_per_byte,
        )
    before, after = source["retain"]["bits_per_byte"], result["retain"]["bits_per_byte"]
    if after > _FORGETTING * before:
        log.warning(
            "Retained text went from %.3f to %.3f bits per byte; a larger corpus.retain_share or vocabulary keeps more.",
            before,
            after,
        )
    return metrics


def _against(own: Json, source: Json) -> Json:
    change = Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
    ratio = {"perplexity_ratio": round(own["perplexity"] / source["perplexity"], 3)}
    return {key: value for key, value in own.items() if key != "costs"} | change | ratio
