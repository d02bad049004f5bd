"""A run or a sweep on the terminal: its stages, its notes and its scores."""

import os
from collections.abc import Callable
from typing import Any

from rich.text import Text

from tokengraft.cli.terminal import format_bytes, format_seconds, print_table, say
from tokengraft.pipeline.system.json_files import Json

_COLOURS = {"done": "green", "failed": "red", "stale": "yellow", "running": "cyan", "pending": "dim"}
_MODELS = ("source", "init", "trained", "control", "bigram")


def print_summary(description: Json) -> None:
    if "runs" in description:
        print_runs(list(description["runs"].values()))
        return
    stages = description["stages"]
    print_table(("stage", "state", "time", "memory", ""), [_stage_row(*item) for item in stages.items()], right=(2, 3))
    if "metrics" in description:
        say()
        print_metrics(description["metrics"])
    notes = [f"{stage}: {note}" for stage, state in stages.items() for note in state["notes"]]
    notes += [f"{state['log']} is the log of {stage}." for stage, state in stages.items() if "log" in state]
    notes += description.get("missing_inputs", {}).values()
    notes += [f"An earlier model of this name is {short(path)}." for path in description.get("earlier_models", [])]
    if description["model"] and description["training_is_unfinished"]:
        notes.append("Training has not finished, so the model is the initialized one.")
    if notes or description["model"]:
        say()
    for note in notes:
        say(f"Note: {note}")
    for title in ("model", "report"):
        if description.get(title):
            say(f"{title.capitalize()}: {short(description[title])}")


def short(path: Any) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def print_runs(runs: list[Json]) -> None:
    def row(run: Json) -> tuple[Any, ...]:
        stopped = [(name, stage) for name, stage in run["stages"].items() if stage["state"] == run["state"] != "done"]
        score = run.get("metrics", {}).get("trained", {}).get("bits_per_byte")
        detail = ": ".join(filter(None, (stopped[0][0], stopped[0][1].get("reason")))) if stopped else ""
        return run["name"], _state(run["state"]), "" if score is None else f"{score:.3f}", detail

    print_table(("run", "state", "bits per byte", ""), map(row, runs), right=(2,))


def _state(state: str) -> Text:
    return Text(state, _COLOURS[state])


def _stage_row(name: str, stage: Json) -> tuple[Any, ...]:
    details = [
        "skipped" if stage.get("skipped") else "cached" if stage["cached"] else None,
        stage.get("reason"),
        stage.get("resumed_from_step") and f"resumed from step {stage['resumed_from_step']}",
        stage.get("checkpoint_step") and f"checkpoint at step {stage['checkpoint_step']}",
    ]
    memory = stage.get("peak_memory_bytes")
    cost = (format_seconds(stage["seconds"]), format_bytes(memory)) if memory else ("", "")
    return name, _state(stage["state"]), *cost, "; ".join(filter(None, details))


def print_metrics(metrics: Json) -> None:
    models = [name for name in _MODELS if name in metrics]
    source = metrics["source"]

    def row(title: str, form: str, pick: Callable[[Json], Any]) -> list[str]:
        def cell(scores: Json) -> str:
            try:
                value = pick(scores)
            except (KeyError, TypeError):
                return ""
            return "" if value is None else form.format(value)

        return [title, *(cell(metrics[name]) for name in models)]

    pseudo = "pseudo-" if source.get("masked") else ""
    rows = [
        row(f"{pseudo}bits per byte", "{:.3f}", lambda m: m["bits_per_byte"]),
        row("  95% interval", "{0[0]:.2f}–{0[1]:.2f}", lambda m: m["bits_per_byte_interval"]),
        *(
            row(f"  {language}", "{:.3f}", lambda m, name=language: m["languages"][name]["bits_per_byte"])  # type: ignore[misc]
            for language in source.get("languages", {})
        ),
        row("  on retained text", "{:.3f}", lambda m: m["retain"]["bits_per_byte"]),
        row("  on a repeated line (echo)", "{:.3f}", lambda m: m["echo"]),
        row("  saved by context", "{:.3f}", lambda m: m["context_gain"]),
        row("bytes per token", "{:.2f}", lambda m: m["bytes_per_token"]),
        row(f"{pseudo}perplexity per token", "{:.1f}", lambda m: m["perplexity"]),
        row("bytes read per second", "{:,.0f}", lambda m: m["speed"]["prefill_bytes_per_second"]),
        row("bytes written per second", "{:,.0f}", lambda m: m["speed"]["generation_bytes_per_second"]),
        row("parameters", "{:,.1f}M", lambda m: m["parameters"] / 1e6),
        *(
            row(f"{task} {measure}", "{:.3f}", lambda m, path=(task, measure): m["tasks"][path[0]][path[1]])  # type: ignore[misc]
            for task, measures in source.get("tasks", {}).items()
            for measure, value in measures.items()
            if isinstance(value, float)
        ),
    ]
    print_table(("", *models), [cells for cells in rows if any(cells[1:])], right=range(1, len(models) + 1))
