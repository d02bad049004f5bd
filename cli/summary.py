"""A run or a sweep on the terminal: its stages, its notes and its scores."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from tokengraft.cli.terminal import print_table, say, short
from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.evaluate import measures
from tokengraft.pipeline.evaluate.measures import TITLES, headline, is_task, task_table
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.runs.states import RunState, StageState, format_bytes, format_seconds

_COLOURS = {"done": "green", "failed": "red", "stale": "yellow", "running": "cyan", "pending": "dim"}
_MODELS = ("source", "init", "trained", "control", "bigram")


def print_summary(description: RunState) -> None:
    if "runs" in description:
        _print_runs(list(description["runs"].values()))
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
    if verdict := description.get("check"):
        say()
        say(verdict["headline"])
        say(f"{'PASS' if verdict['passed'] else 'FAIL'}. {verdict['verdict']}", "green" if verdict["passed"] else "red")
        for failure in verdict["failed"]:
            say(f"  {failure}")
        say(f"Next: {verdict['next']}")


def _print_runs(runs: list[RunState]) -> None:
    def row(run: RunState) -> tuple[Any, ...]:
        stopped = [(name, stage) for name, stage in run["stages"].items() if stage["state"] == run["state"] != "done"]
        metrics = run.get("metrics", {})
        score = metrics.get("trained", {}).get("bits_per_byte")
        shown = "" if score is None else f"{score:.3f}"
        if is_task(metrics):
            shown = f"{TITLES[headline(metrics)]}: {metrics['trained']['agreement'][headline(metrics)]:.3f}"
        detail = ": ".join(filter(None, (stopped[0][0], stopped[0][1].get("reason")))) if stopped else ""
        return run["name"], _state(run["state"]), shown, detail or run.get("check", {}).get("verdict", "")

    title = "score" if any(is_task(run.get("metrics", {})) for run in runs) else "bits per byte"
    print_table(("run", "state", title, ""), map(row, runs), right=(2,))


def _state(state: str) -> Text:
    return Text(state, _COLOURS[state])


def _stage_row(name: str, stage: StageState) -> tuple[Any, ...]:
    details = [
        "skipped" if stage.get("skipped") else "cached" if stage["cached"] else None,
        stage.get("reason"),
        stage.get("resumed_from_step") and f"resumed from step {stage['resumed_from_step']}",
        stage.get("checkpoint_step") and f"checkpoint at step {stage['checkpoint_step']}",
    ]
    memory = stage.get("peak_memory_bytes")
    cost = (format_seconds(stage["seconds"]), format_bytes(memory)) if memory else ("", "")
    return name, _state(stage["state"]), *cost, "; ".join(str(one) for one in details if one)


def print_metrics(metrics: Json, titles: dict[str, str] | None = None) -> None:
    scores, source = {name: dotted(metrics[name]) for name in _MODELS if name in metrics}, metrics["source"]
    header, right = ("", *((titles or {}).get(name, name) for name in scores)), range(1, len(scores) + 1)
    if is_task(metrics):
        print_table(header, task_table(metrics, list(scores)), right)
        return

    def row(title: str, key: str, form: Callable[[Any], str] = "{:.3f}".format) -> list[str]:
        return [title, *("" if own.get(key) is None else form(own[key]) for own in scores.values())]

    pseudo = "pseudo-" if source.get("masked") else ""
    rows = [
        row(f"{pseudo}bits per byte", "bits_per_byte"),
        row("  95% interval", "bits_per_byte_interval", "{0[0]:.2f}–{0[1]:.2f}".format),
        *(row(f"  {language}", f"languages.{language}.bits_per_byte") for language in source.get("languages", {})),
        row("  inside documents", "inside.bits_per_byte"),
        row("  on retained text", "retain.bits_per_byte"),
        row("  on a repeated line (echo)", "echo"),
        row("  on answers from context", "answering"),
        row("  saved by context", "context_gain"),
        row("bytes per token", "bytes_per_token", "{:.2f}".format),
        row(f"{pseudo}perplexity per token", "perplexity", "{:.1f}".format),
        row("bytes read per second", "speed.prefill_bytes_per_second", "{:,.0f}".format),
        row("bytes written per second", "speed.generation_bytes_per_second", "{:,.0f}".format),
        *(row(title, key, f"{{:{form}}}".format) for title, key, form in measures.ROWS),
        row("parameters", "parameters", lambda count: f"{count / 1e6:,.1f}M"),
    ]
    for task, found in source.get("tasks", {}).items():
        rows += [row(f"{task} {key}", f"tasks.{task}.{key}") for key in found if isinstance(found[key], float)]
    print_table(header, [cells for cells in rows if any(cells[1:])], right)
