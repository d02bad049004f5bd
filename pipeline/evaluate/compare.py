"""Models' scores side by side, with what changed against the source, and the bigram floor."""

from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.evaluate.bigram import bigram_costs
from tokengraft.pipeline.evaluate.checks import quality_lost
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.held_out import HeldOut
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def compare_scores(
    scores: dict[str, Json], target: Vocabulary, texts: CorpusSample, held_out: HeldOut, max_loss: float | None
) -> Json:
    """`scores` holds `source`, `init` and `trained`, and perhaps `control`."""
    metrics = {name: _against(own, scores["source"]) for name, own in scores.items()}
    metrics["bigram"] = bigram_costs(target, texts.train, held_out.test.first).summary("bits_per_byte")
    if held_out.retain:
        metrics["bigram"]["retain"] = bigram_costs(target, texts.retain, held_out.retain.first).summary("bits_per_byte")
    return metrics if max_loss is None else metrics | {"budget": _budget(metrics, max_loss)}


def _budget(metrics: Json, max_loss: float) -> Json:
    losses = {"test": quality_lost(metrics)}
    if metrics["trained"].get("validation"):
        losses["validation"] = quality_lost({name: metrics[name]["validation"] for name in ("source", "trained")})
    kept = max(losses.values()) <= max_loss
    return {"max_loss": max_loss, "kept": kept} | {split: round(loss, 4) for split, loss in losses.items()}


def _against(own: Json, source: Json) -> Json:
    compared = {key: value for key, value in own.items() if key != "costs"}
    compared |= Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
    compared["perplexity_ratio"] = round(own["perplexity"] / source["perplexity"], 3)
    compared |= {key: _against(own[key], source[key]) for key in ("inside", "retain", "validation") if own.get(key)}
    if "languages" in own:
        compared["languages"] = {
            name: _against(part, source["languages"][name]) for name, part in own["languages"].items()
        }
    return compared
