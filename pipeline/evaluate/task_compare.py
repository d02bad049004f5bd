"""Task models' scores side by side, each with its agreement with the source."""

from tokengraft.pipeline.evaluate.agreement import agreement
from tokengraft.pipeline.system.json_files import Json

_SHOWN = 6


def compare_tasks(kind: str, scores: dict[str, Json]) -> Json:
    """`scores` holds `source`, `init` and `trained`."""
    source = scores["source"]
    metrics: Json = {"kind": kind}
    for name, own in scores.items():
        others = {key: _against(kind, part, source["others"][key]) for key, part in own["others"].items()}
        languages = {key.removeprefix("language:"): part for key, part in others.items() if key.startswith("language:")}
        metrics[name] = _against(kind, own, source) | {key: others.get(key) for key in ("retain", "beyond")}
        metrics[name] |= {"languages": languages} if languages else {}
    if kind not in ("embedding", "reranker"):
        rows = zip(source["inputs"], source["answers"], scores["trained"]["answers"], strict=True)
        changed = [{"input": asked, "source": old, "trained": new} for asked, old, new in rows if old != new]
        metrics["changed_answers"] = changed[:: len(changed) // _SHOWN + 1]
    return metrics


def _against(kind: str, own: Json, source: Json) -> Json:
    kept = {key: value for key, value in own.items() if key not in ("inputs", "answers", "others")}
    return kept | {"agreement": agreement(kind, own["answers"], source["answers"])}
