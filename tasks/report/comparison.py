"""Runs side by side: the settings that differ, the scores, and ranks among runs that were scored alike."""

import json
from dataclasses import replace
from typing import TypedDict

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.intervals import Costs
from tokengraft.pipeline.evaluate.metrics import (
    MEASURES,
    MODELS,
    Figures,
    Measure,
    Metrics,
    is_task,
    main_measure,
    speed_ups,
    tokens_saved,
)
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.states import format_value

_COLUMNS = (
    Measure("agreement", "agreement", better="higher"),
    MEASURES["chrf"],
    Measure("parameter_share", "parameters", ".0%"),
    MEASURES["bits_per_byte"],
    Measure("behind_best", "behind best", "+.3f"),
    Measure("init_bits_per_byte", "at init"),
    Measure("source_bits_per_byte", "source"),
    MEASURES["tokens_saved"],
    replace(MEASURES["echo"], title="echo"),
    Measure("retain_change", "retained", "+.3f"),
    Measure("speed_up", "speed-up", ".1f", "higher"),
)


class ComparedRun(TypedDict):
    name: str
    state: str
    group: int | None
    """Of the runs with the same scored passages and the same kind of score."""
    rank: int | None
    text_sha256: str | None
    scores: Figures
    settings: dict[str, object]


class Comparison(TypedDict):
    """As `compare --json` gives it."""

    runs: list[ComparedRun]
    """Best first within each group."""
    settings: list[str]
    same_text: bool
    notes: list[str]


def compare_runs(records: list[Record]) -> Comparison:
    settings = [record.workflow.select(*Workflow.types_by_key()) for record in records]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({json.dumps(own.get(key)) for own in settings}) > 1]
    rows = {
        record: _row(record, {key: own.get(key) for key in differing})
        for record, own in zip(records, settings, strict=True)
    }
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        if record.metrics:
            groups.setdefault((record.metrics["trained"]["text_sha256"], _kind(record.metrics)), []).append(record)
    for number, members in enumerate(groups.values(), 1):
        main = main_measure(members[0].metrics)
        losses = {one: main.of(one.metrics["trained"]) * (-1 if main.better == "higher" else 1) for one in members}
        best = min(members, key=losses.__getitem__)
        for member, loss in losses.items():
            rows[member]["group"] = number
            rows[member]["rank"] = 1 + sum(other < loss for other in losses.values()) if len(members) > 1 else None
            if member is not best and not is_task(member.metrics):
                rows[member]["scores"] |= _costs(member).minus(_costs(best)).summary("behind_best")
    ordered = sorted(rows.values(), key=lambda row: (row["group"] is None, row["group"] or 0, row["rank"] or 0))
    return {"runs": ordered, "settings": differing, "same_text": len(groups) <= 1, "notes": _notes(records, ordered)}


def table_of(comparison: Comparison) -> tuple[list[str], list[list[str]], range]:
    """The header, the cells, and the columns that hold numbers. Columns that no run fills are left out."""
    runs = comparison["runs"]
    words = {"run": [run["name"] for run in runs]}
    if any(run["state"] != "done" for run in runs):
        words["state"] = [run["state"] for run in runs]
    words |= {key: [as_typed(run["settings"][key]) for run in runs] for key in comparison["settings"]}
    numbers = {} if comparison["same_text"] else {"group": [str(run["group"] or "") for run in runs]}
    numbers["rank"] = [str(run["rank"] or "") for run in runs]
    numbers |= {one.title: [one.shown(one.of(run["scores"])) for run in runs] for one in _COLUMNS}
    columns = words | {title: cells for title, cells in numbers.items() if any(cells)}
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)], range(len(words), len(columns))


def as_typed(value: object) -> str:
    """A setting as it would be typed."""
    if isinstance(value, list) and value:
        return ", ".join(map(as_typed, value))
    return format_value(value)


def _kind(metrics: Metrics) -> str:
    return metrics.get("kind") or ("masked" if metrics["trained"].get("masked") else "causal")


def _costs(record: Record) -> Costs:
    scores = record.read("score:trained", "scores.json") or record.read("score:init", "scores.json")
    return Costs(**scores["costs"])


def _row(record: Record, settings: dict[str, object]) -> ComparedRun:
    return {
        "name": record.name,
        "state": record.description["state"],
        "group": None,
        "rank": None,
        "text_sha256": record.metrics.get("trained", {}).get("text_sha256"),
        "scores": _scores(record) if record.metrics else {},
        "settings": settings,
    }


def _scores(record: Record) -> Figures:
    metrics = record.metrics
    source, result, speeds = metrics["source"], metrics["trained"], list(speed_ups(metrics).values())
    scores: Figures = {
        "bits_per_byte": result["bits_per_byte"],
        "behind_best": None,
        "behind_best_interval": None,
        **{f"{name}_bits_per_byte": metrics.get(name, {}).get("bits_per_byte") for name in MODELS if name != "trained"},
        "bytes_per_token": result["bytes_per_token"],
        "source_bytes_per_token": source["bytes_per_token"],
        "tokens_saved": round(tokens_saved(metrics), 4),
        "echo": result.get("echo"),
        "retain_change": (result.get("retain") or {}).get("change"),
        "speed_up": round(speeds[-1], 2) if speeds else None,
        "parameters": result["parameters"],
        "seconds": round(sum(stage["seconds"] for stage in record.description["stages"].values()), 2),
    }
    if is_task(metrics):
        scores["chrf" if "chrf" in result else "agreement"] = main_measure(metrics).of(result)
        scores["parameter_share"] = round(result["parameters"] / source["parameters"], 4)
    return scores


def _notes(records: list[Record], rows: list[ComparedRun]) -> list[str]:
    notes, results = [], {record.name: record.metrics["trained"] for record in records if record.metrics}
    if len({result["text_sha256"] for result in results.values()}) > 1:
        notes.append(
            "Runs in different groups were scored on different text, so they are not ranked against each other; "
            "give them the same corpus.test and eval.passages."
        )
    if len(kinds := sorted({_kind(record.metrics) for record in records if record.metrics}, reverse=True)) > 1:
        named = " and ".join(kinds).capitalize()
        notes.append(f"{named} models have different kinds of score, so they are not ranked together.")
    if len({retain["text_sha256"] for result in results.values() if (retain := result.get("retain"))}) > 1:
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
