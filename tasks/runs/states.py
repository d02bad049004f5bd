"""Each stage's state and its cause, as `status`, `run` and `rerun` give them, and the options of such a call."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tokengraft.pipeline.config.workflow import STAGES, check_stage
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.train.resume_point import latest_checkpoint
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.ownership import is_held

# Sizes, times and settings as the terminal, the pages and `status --json` all spell them.


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 10 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


# One call of `run` or `rerun`: its options, and how it shows its progress.


@dataclass(frozen=True)
class Invocation:
    until: str | None = None
    force: Sequence[str] = ()
    dry_run: bool = False
    workers: int = 1
    scheduler: str | None = None
    show_step: Callable[[str, Step], AbstractContextManager[None]] = lambda run, step: nullcontext()
    """Is entered while a step is built for the run of this name."""
    log: Callable[[int, str], None] = logging.getLogger(__name__).log
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    began: float = field(default_factory=time.time)
    stopping: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        for stage in (*self.force, *filter(None, [self.until])):
            check_stage(stage)
        if self.workers < 1:
            raise InputError(f"workers is {self.workers}; set it to 1 or more.")


# Each stage's state, and why: the JSON of `status`, `run` and `rerun`.

_WORST_FIRST = ("running", "failed", "stale", "pending", "done")
_KILLED = "Its process was killed, perhaps for lack of memory."


def describe_run(run: Run, invocation: str | None = None) -> Json:
    """A stage is `cached` unless the command `invocation` built some of it for this run."""
    stages = {stage: _describe_stage(run, stage, invocation) for stage in STAGES}
    states = {stage["state"] for stage in stages.values()}
    if invocation is None and run.store.processes_running(run.name) and states != {"done"}:
        states.add("running")
    description: Json = {"name": run.name, "state": worst(states), "stages": stages}
    description["folder"] = str(run.folder)
    description["model"] = None
    if model := run.model():  # if another run has made it, this one links to it only once it has run again
        description["model"] = str(run.folder / "model" if run.files.holds("model", model.key) else model.folder)
    description["training_is_unfinished"] = stages["train"]["state"] != "done"
    if evaluation := run.plan.result("eval"):
        description["metrics"] = read_json(evaluation.folder / "metrics.json")
    if earlier := sorted(map(str, run.folder.glob("earlier/*/model"))):
        description["earlier_models"] = earlier
    return description | ({"missing_inputs": run.plan.inputs.missing} if run.plan.inputs.missing else {})


def worst(states: Iterable[str]) -> str:
    return min(states, key=_WORST_FIRST.index)


def cost_of(manifests: list[Json], built_now: Sequence[Json] = ()) -> Json:
    """Of the steps that this command built or, if it built none, of all."""
    counted = built_now or manifests
    return {
        "seconds": round(sum((manifest["seconds"] for manifest in counted), 0.0), 2),
        "peak_memory_bytes": max((manifest["peak_memory_bytes"] for manifest in counted), default=0),
        "notes": list(dict.fromkeys(note for manifest in manifests for note in manifest["notes"])),
    }


def describe_refusal(name: str, problem: str) -> Json:
    """A sweep's cell whose input is wrong."""
    stages: Json = {stage: {"state": "pending", "cached": False, "seconds": 0.0, "notes": []} for stage in STAGES}
    stages[STAGES[0]] |= {"state": "failed", "reason": problem, "error": problem, "bad_input": True}
    return {"name": name, "state": "failed", "stages": stages}


def describe_sweep(name: str, runs: dict[str, Json]) -> Json:
    return {"name": name, "state": worst(run["state"] for run in runs.values()), "runs": runs}


def runs_in(description: Json) -> list[Json]:
    """A sweep's cells, or the one run."""
    return list(description["runs"].values()) if "runs" in description else [description]


def failures_in(description: Json, invocation: Invocation) -> list[tuple[str, str, Json]]:
    """Of each run that did not get as far as `until`: its name, the stage that stopped it, and that stage's state."""
    failures, asked = [], STAGES[: STAGES.index(invocation.until or STAGES[-1]) + 1]
    for run in () if invocation.dry_run else runs_in(description):
        unfinished = [stage for stage in asked if run["stages"][stage]["state"] != "done"]
        if stopped := [stage for stage in unfinished if run["stages"][stage]["state"] == "failed"] or unfinished:
            state = {"error": "It did not run.", "bad_input": False} | run["stages"][stopped[0]]
            failures.append((run["name"], stopped[0], state))
    return failures


def step_failure(run: Run, step: Step) -> Json:
    """Empty unless the step's last attempt failed."""
    key = run.plan.key(step)
    if not key or run.plan.artifact(step):
        return {}
    try:
        return run.failures.get(step.name) or read_json(run.store.work_folder(key).failure)
    except InputError:
        return {}


def _describe_stage(run: Run, stage: str, invocation: str | None) -> Json:
    plan = run.plan
    steps = plan.steps_of(stage) or [plan.finals[stage]]
    described = [_describe_step(run, step) for step in steps]
    state = min(described, key=lambda step: _WORST_FIRST.index(step["state"]))
    if not plan.steps_of(stage):  # a skipped stage shares its parent's artifact, but not its parent's failure
        state = {"state": "done", "skipped": True} if state["state"] == "done" else {"state": "pending"}
    manifests = [found.manifest for step in plan.steps_of(stage) if (found := plan.artifact(step))]
    built_now = [one for one in manifests if one["built_by"] == {"run": run.name, "invocation": invocation}]
    state |= {"cached": state["state"] == "done" and not built_now} | cost_of(manifests, built_now)
    if built_now and state["state"] == "done" and stage in run.reasons:
        state["reason"] = run.reasons[stage].replace("it waits for", "it follows")
    return _describe_training(run) | state if stage == "train" else state


def _describe_training(run: Run) -> Json:
    step = run.plan.finals["train"]
    key, found = run.plan.key(step), run.plan.artifact(step)
    return {
        "resumed_from_step": found.report.get("resumed_from_step", 0) if found else 0,
        "checkpoint_step": latest_checkpoint(run.store.work_folder(key).checkpoints) if key else None,
    }


def _describe_step(run: Run, step: Step) -> Json:
    if run.plan.artifact(step):
        return {"state": "done"}
    key = run.plan.key(step)
    if key:
        work = run.store.work_folder(key)
        if is_held(work.lock):
            return {"state": "running"}
        if run.plan.artifact(step):  # published a moment ago
            return {"state": "done"}
        if failure := step_failure(run, step) or (work.out.exists() and {"error": _KILLED}):
            details = {"error": failure["error"], "bad_input": failure.get("bad_input", False), "log": str(work.log)}
            return {"state": "failed", "reason": failure["error"]} | details
        if damage := run.store.damage(run.store.folder(key)):
            return {"state": "stale", "reason": damage}
    if step.stage in run.forced:
        return {"state": "stale", "reason": "forced"}
    return _describe_change(run, step, key)


def _describe_change(run: Run, step: Step, key: str | None) -> Json:
    last = run.record.get("artifacts", {}).get(step.name)
    if not last:
        # A step that is new to a stage that was done, such as another method's signal.
        was_done = run.plan.finals[step.stage].name in run.record.get("artifacts", {})
        unbuilt = step is run.plan.finals[step.stage] or not was_done
        return {"state": "pending"} if unbuilt else {"state": "stale", "reason": f"it now needs {step.name}"}
    if not run.plan.is_decided and not key:
        return {"state": "stale", "reason": "it waits for auto to choose a mode"}
    if not (before := run.store.manifest(last).get("ingredients")):
        return {"state": "stale", "reason": "its artifact was deleted"}
    now = run.plan.ingredients(step) or step.ingredients
    reasons = [
        f"{name} {format_value(before['settings'].get(name))} → {format_value(now['settings'].get(name))}"
        for name in _differing(before["settings"], now["settings"])
        if name in before["settings"] and name in now["settings"]
    ]
    reasons += [f"{name} changed" for name in _differing(before["inputs"], now["inputs"])]
    if before["version"] != now["version"] and not reasons:
        reasons.append("this release makes it differently")
    if key:
        reasons += [f"{alias} changed" for alias in _differing(before["parents"], now["parents"]) if not reasons]
    elif not reasons:
        stage = next(need.step.stage for need in step.parents.values() if not run.plan.artifact(need.step))
        reasons.append(f"it waits for {stage}")
    changed = [f"{name} changed" for name in _differing(before["settings"], now["settings"])]
    return {"state": "stale", "reason": ", ".join(reasons or changed or ["forced"])}


def _differing(before: Json, now: Json) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]
