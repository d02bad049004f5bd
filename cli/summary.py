"""A run or a sweep on the terminal: its stages, its notes and its scores."""

from rich.text import Text

from tokengraft.cli.terminal import print_table, say, short
from tokengraft.pipeline.evaluate.metrics import MODELS, Metrics, is_task, main_measure, score_table
from tokengraft.tasks.runs.states import RunState, StageState, format_bytes, format_seconds

_COLOURS = {"done": "green", "failed": "red", "stale": "yellow", "running": "cyan", "pending": "dim"}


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
        if verdict["training"]:
            say(verdict["training"])
        say(f"Next: {verdict['next']}")


def print_metrics(metrics: Metrics, result: str = "trained") -> None:
    """`result` heads the column of the run's own model."""
    models = [name for name in MODELS if name in metrics]
    rows = [[measure.title, *cells] for measure, cells in score_table(metrics, models).items()]
    print_table(("", *(result if name == "trained" else name for name in models)), rows, range(1, len(models) + 1))


def _print_runs(runs: list[RunState]) -> None:
    def row(run: RunState) -> tuple[str | Text, ...]:
        stopped = [(name, stage) for name, stage in run["stages"].items() if stage["state"] == run["state"] != "done"]
        shown = ""
        if metrics := run.get("metrics"):
            main = main_measure(metrics)
            shown = (f"{main.title}: " if is_task(metrics) else "") + main.shown(main.of(metrics["trained"]))
        detail = ": ".join(filter(None, (stopped[0][0], stopped[0][1].get("reason")))) if stopped else ""
        return run["name"], _state(run["state"]), shown, detail or run.get("check", {}).get("verdict", "")

    title = "score" if any(is_task(run.get("metrics", {})) for run in runs) else "bits per byte"
    print_table(("run", "state", title, ""), map(row, runs), right=(2,))


def _state(state: str) -> Text:
    return Text(state, _COLOURS[state])


def _stage_row(name: str, stage: StageState) -> tuple[str | Text, ...]:
    details = [
        "skipped" if stage.get("skipped") else "cached" if stage["cached"] else None,
        stage.get("reason"),
        stage.get("resumed_from_step") and f"resumed from step {stage['resumed_from_step']}",
        stage.get("checkpoint_step") and f"checkpoint at step {stage['checkpoint_step']}",
    ]
    memory = stage.get("peak_memory_bytes")
    cost = (format_seconds(stage["seconds"]), format_bytes(memory)) if memory else ("", "")
    return name, _state(stage["state"]), *cost, "; ".join(str(one) for one in details if one)
