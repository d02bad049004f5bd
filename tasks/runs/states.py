"""One command's options, and what `status`, `run` and `rerun` say of each stage: its state, the cause and the cost."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TypedDict, cast

from tokengraft.pipeline.config.workflow import STAGES, check_stage, stages_until
from tokengraft.pipeline.evaluate.metrics import Metrics
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.train.spec import latest_checkpoint
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import Artifact, Failure
from tokengraft.tasks.store.ownership import is_held

_WORST_FIRST = ("running", "failed", "stale", "pending", "done")
_KILLED = "Its process was killed, perhaps for lack of memory."


@dataclass(frozen=True)
class Invocation:
    """One call of `run` or `rerun`: its options, and how it shows its progress."""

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


class StageState(TypedDict, total=False):
    state: str
    reason: str
    """Why it is stale or failed, or why this command built it again."""
    cached: bool
    skipped: bool
    seconds: float
    peak_memory_bytes: int
    notes: list[str]
    # Of one that failed:
    error: str
    bad_input: bool
    log: str
    # Of `train`:
    tokens: int | None
    """The budget, once it is chosen."""
    resumed_from_step: int
    checkpoint_step: int | None


class RunState(TypedDict, total=False):
    """The JSON of a run, which has `stages`, or of a sweep, which has `runs`."""

    name: str
    state: str
    stages: dict[str, StageState]
    runs: dict[str, "RunState"]
    folder: str
    model: str | None
    training_is_unfinished: bool
    earlier_models: list[str]
    missing_inputs: dict[str, str]
    metrics: Metrics
    check: Json
    report: str


def describe_run(run: Run, invocation: str | None = None) -> RunState:
    """A stage is `cached` unless the command `invocation` built some of it for this run."""
    stages = {stage: _describe_stage(run, stage, invocation) for stage in STAGES}
    state = worst(stage["state"] for stage in stages.values())
    if invocation is None and state != "done" and run.store.processes_running(run.name):
        state = "running"
    described = RunState(name=run.name, state=state, stages=stages, folder=str(run.folder), model=None)
    if model := run.model():  # if another run has made it, this one links to it only once it has run again
        described["model"] = str(run.folder / "model" if run.files.holds("model", model.key) else model.folder)
    described["training_is_unfinished"] = stages["train"]["state"] != "done"
    if evaluation := run.plan.result("eval"):
        described["metrics"] = cast(Metrics, read_json(evaluation.folder / "metrics.json"))
    if earlier := sorted(map(str, run.folder.glob("earlier/*/model"))):
        described["earlier_models"] = earlier
    if missing := run.plan.inputs.missing:
        described["missing_inputs"] = missing
    return described


def describe_refusal(name: str, problem: str) -> RunState:
    """A sweep's cell whose input is wrong."""
    stages = {stage: StageState(state="pending", cached=False, seconds=0.0, notes=[]) for stage in STAGES}
    stages[STAGES[0]] |= StageState(state="failed", reason=problem, error=problem, bad_input=True)
    return RunState(name=name, state="failed", stages=stages)


def describe_sweep(name: str, runs: dict[str, RunState]) -> RunState:
    return RunState(name=name, state=worst(run["state"] for run in runs.values()), runs=runs)


def worst(states: Iterable[str]) -> str:
    return min(states, key=_WORST_FIRST.index)


def cost_of(artifacts: Iterable[Artifact], run: str = "", invocation: str | None = None) -> StageState:
    """Of the steps that this command built for this run or, if it built none, of all."""
    manifests = [artifact.manifest for artifact in artifacts]
    built_now = [one for one in manifests if one["built_by"] == {"run": run, "invocation": invocation}]
    return StageState(
        cached=not built_now,
        seconds=round(sum((one["seconds"] for one in built_now or manifests), 0.0), 2),
        peak_memory_bytes=max((one["peak_memory_bytes"] for one in built_now or manifests), default=0),
        notes=list(dict.fromkeys(note for one in manifests for note in one["notes"])),
    )


def runs_in(described: RunState) -> list[RunState]:
    """A sweep's cells, or the one run."""
    return list(described["runs"].values()) if "runs" in described else [described]


def failures_in(described: RunState, invocation: Invocation) -> list[tuple[str, str, StageState]]:
    """Of each run that did not get as far as `until`: its name, the stage that stopped it, and that stage's state."""
    failures = []
    for run in () if invocation.dry_run else runs_in(described):
        unfinished = [stage for stage in stages_until(invocation.until) if run["stages"][stage]["state"] != "done"]
        if stopped := [stage for stage in unfinished if run["stages"][stage]["state"] == "failed"] or unfinished:
            state = StageState(error="It did not run.", bad_input=False) | run["stages"][stopped[0]]
            failures.append((run["name"], stopped[0], state))
    return failures


def step_failure(run: Run, step: Step) -> Failure:
    """Empty unless the step's last attempt failed."""
    if not (key := run.plan.key(step)) or run.plan.artifact(step):
        return {}
    return run.failures.get(step.name) or run.store.work_folder(key).last_failure()


def format_value(value: object) -> str:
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


def _describe_stage(run: Run, stage: str, invocation: str | None) -> StageState:
    plan, final = run.plan, run.plan.finals[stage]
    if steps := plan.steps_of(stage):
        state = min((_describe_step(run, step) for step in steps), key=lambda one: _WORST_FIRST.index(one["state"]))
    else:  # a skipped stage shares its parent's artifact, but not its parent's failure
        state = StageState(state="done", skipped=True) if plan.artifact(final) else StageState(state="pending")
    state |= cost_of(filter(None, map(plan.artifact, steps)), run.name, invocation)
    if state["state"] != "done":
        state["cached"] = False
    elif not state["cached"] and stage in run.reasons:
        state["reason"] = run.reasons[stage].replace("it waits for", "it follows")
    if stage == "train":
        key, found = plan.key(final), plan.artifact(final)
        state["tokens"] = plan.inputs.workflow.train.budget
        state["resumed_from_step"] = found.report.get("resumed_from_step", 0) if found else 0
        state["checkpoint_step"] = latest_checkpoint(run.store.work_folder(key).checkpoints) if key else None
    return state


def _describe_step(run: Run, step: Step) -> StageState:
    if run.plan.artifact(step):
        return StageState(state="done")
    if key := run.plan.key(step):
        work = run.store.work_folder(key)
        if is_held(work.lock):
            return StageState(state="running")
        if run.plan.artifact(step):  # published a moment ago
            return StageState(state="done")
        if (failure := step_failure(run, step)) or work.out.exists():
            error, bad_input = failure.get("error", _KILLED), failure.get("bad_input", False)
            return StageState(state="failed", reason=error, error=error, bad_input=bad_input, log=str(work.log))
        if damage := run.store.damage(run.store.folder(key)):
            return StageState(state="stale", reason=damage)
    reason = "forced" if step.stage in run.forced else _why_stale(run, step)
    return StageState(state="stale", reason=reason) if reason else StageState(state="pending")


def _why_stale(run: Run, step: Step) -> str | None:
    """None if neither it nor its stage was ever made."""
    plan, last = run.plan, run.record.artifacts
    if step.name not in last:  # it may be new to a stage that was done, as another method's signal is
        return f"it now needs {step.name}" if plan.finals[step.stage].name in last else None
    now = plan.ingredients(step)
    if not (now or plan.is_decided):
        return "it waits for auto to choose a mode"
    if plan.awaits_budget(step):
        return "it waits for a new budget"
    if not (before := run.store.manifest(last[step.name]).get("ingredients")):
        return "its artifact was deleted"
    old, new = before["settings"], step.ingredients["settings"]
    both = [name for name in _differing(old, new) if name in old and name in new]
    reasons = [f"{name} {format_value(old[name])} → {format_value(new[name])}" for name in both]
    if reasons := reasons + [f"{name} changed" for name in _differing(before["inputs"], step.inputs)]:
        return ", ".join(reasons)
    if before["version"] != step.version:
        return "this release makes it differently"
    if not now:
        return f"it waits for {next(one.step.stage for one in step.parents.values() if not plan.artifact(one.step))}"
    changed = _differing(before["parents"], now["parents"]) or _differing(old, new)
    return ", ".join(f"{name} changed" for name in changed) or "forced"


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]
