"""Runs side by side: the settings that differ, the scores, and ranks among runs that were scored alike."""

import json
from typing import Any

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import tokens_saved
from tokengraft.pipeline.evaluate.measures import headline, is_task
from tokengraft.pipeline.evaluate.passages import Costs
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.report.findings import speed_up
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.states import format_value

COLUMNS = {
    "agreement": ("agreement", "{:.3f}"),
    "parameter_share": ("parameters", "{:.0%}"),
    "bits_per_byte": ("bits per byte", "{:.3f}"),
    "behind_best": ("behind best", "{:+.3f}"),
    "init_bits_per_byte": ("at init", "{:.3f}"),
    "source_bits_per_byte": ("source", "{:.3f}"),
    "tokens_saved": ("tokens saved", "{:.0%}"),
    "echo": ("echo", "{:.2f}"),
    "retain_change": ("retained", "{:+.3f}"),
    "speed_up": ("speed", "{:.1f}×"),
}
"""The scores that tables show, with their titles and forms."""


def compare_runs(records: list[Record]) -> Json:
    """Best first within each group. A group is the runs with the same scored passages and the same kind of score."""
    settings = [record.workflow.select(*Workflow.types_by_key()) for record in records]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({json.dumps(own.get(key)) for own in settings}) > 1]
    rows = {
        record.name: _row(record) | {"settings": {key: own.get(key) for key in differing}}
        for record, own in zip(records, settings, strict=True)
    }
    groups: dict[tuple[str, object], list[Record]] = {}
    for record in records:
        if result := record.metrics.get("trained"):
            groups.setdefault((result["text_sha256"], _kind(record.metrics)), []).append(record)
    for number, members in enumerate(groups.values(), 1):
        scores = [_rank_by(rows[member.name]["scores"]) for member in members]
        best = members[scores.index(min(scores))]
        for member, score in zip(members, scores, strict=True):
            row = rows[member.name]
            row["group"] = number
            if len(members) > 1:
                row["rank"] = 1 + sum(other < score for other in scores)
                if member is not best and not is_task(member.metrics):
                    row["scores"] |= _costs(member).minus(_costs(best)).summary("behind_best")
    ordered = sorted(rows.values(), key=lambda row: (row["group"] is None, row["group"] or 0, row["rank"] or 0))
    return {"runs": ordered, "settings": differing, "same_text": len(groups) <= 1, "notes": _notes(records, ordered)}


def _kind(metrics: Json) -> str:
    return metrics.get("kind") or ("masked" if metrics["trained"].get("masked") else "causal")


def _rank_by(scores: Json) -> float:
    return -scores["agreement"] if "agreement" in scores else scores["bits_per_byte"]


def _costs(record: Record) -> Costs:
    scores = record.read("score:trained", "scores.json") or record.read("score:init", "scores.json")
    return Costs(**scores["costs"])


def _row(record: Record) -> Json:
    row: Json = {"name": record.name, "state": record.description["state"], "group": None, "rank": None}
    if not (metrics := record.metrics):
        return row | {"text_sha256": None, "scores": {}}
    source, result = metrics["source"], metrics["trained"]
    faster = speed_up(metrics)
    scores = {
        "bits_per_byte": result["bits_per_byte"],
        "behind_best": None,
        "behind_best_interval": None,
        **{
            f"{name}_bits_per_byte": metrics.get(name, {}).get("bits_per_byte")
            for name in ("init", "source", "control", "bigram")
        },
        "bytes_per_token": result["bytes_per_token"],
        "source_bytes_per_token": metrics["source"]["bytes_per_token"],
        "tokens_saved": round(tokens_saved(metrics), 4),
        "echo": result.get("echo"),
        "retain_change": (result.get("retain") or {}).get("change"),
        "speed_up": faster and round(faster, 2),
        "parameters": result["parameters"],
        "seconds": round(sum(stage["seconds"] for stage in record.description["stages"].values()), 2),
    }
    if is_task(metrics):
        scores["agreement"] = result["agreement"][headline(metrics)]
        scores["parameter_share"] = round(result["parameters"] / source["parameters"], 4)
    return row | {"text_sha256": result["text_sha256"], "scores": scores}


def _notes(records: list[Record], rows: list[Json]) -> list[str]:
    notes, results = [], {record.name: record.metrics["trained"] for record in records if record.metrics}
    if len({result["text_sha256"] for result in results.values()}) > 1:
        notes.append(
            "Runs in different groups were scored on different text, so they are not ranked against each other; "
            "give them the same corpus.test and eval.passages."
        )
    if len(kinds := sorted({_kind(record.metrics) for record in records if record.metrics}, reverse=True)) > 1:
        named = " and ".join(kinds).capitalize()
        notes.append(f"{named} models have different kinds of score, so they are not ranked together.")
    if len({result["retain"]["text_sha256"] for result in results.values() if result.get("retain")}) > 1:
        notes.append("The retained text differs between runs; give them the same corpus.retain to compare that column.")
    if close := [row["name"] for row in rows if (row["scores"].get("behind_best_interval") or [1])[0] <= 0]:
        notes.append(f"Too close to the best to tell apart on these passages: {', '.join(close)}.")
    if lossy := [name for name, result in results.items() if result.get("lossy_passages")]:
        notes.append(f"The tokenizer drops or changes text, which flatters the score, in {', '.join(lossy)}.")
    for record in records:
        if not record.metrics:
            name, stage = next(item for item in record.description["stages"].items() if item[1]["state"] != "done")
            why = f": {stage['reason'].rstrip('.')}" if stage.get("reason") else ""
            notes.append(f"{record.name} has no scores ({name} {stage['state']}){why}.")
    return notes


def as_typed(value: Any) -> str:
    """A setting as it would be typed."""
    if isinstance(value, list) and value:
        return ", ".join(map(as_typed, value))
    return format_value(value)


def table_of(comparison: Json) -> tuple[list[str], list[list[str]], range]:
    """The header, the cells, and the columns that hold numbers. Columns that no run fills are left out."""
    runs = comparison["runs"]
    words = {"run": [run["name"] for run in runs]}
    if any(run["state"] != "done" for run in runs):
        words["state"] = [run["state"] for run in runs]
    words |= {key: [as_typed(run["settings"][key]) for run in runs] for key in comparison["settings"]}
    places = ("rank",) if comparison["same_text"] else ("group", "rank")
    numbers = {key: [str(run[key] or "") for run in runs] for key in places}
    for key, (title, form) in COLUMNS.items():
        numbers[title] = ["" if (score := run["scores"].get(key)) is None else form.format(score) for run in runs]
    columns = words | {title: cells for title, cells in numbers.items() if any(cells)}
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)], range(len(words), len(columns))
