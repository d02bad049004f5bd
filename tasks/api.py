"""Running, rerunning and asking after runs and sweeps."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokengraft.pipeline.config.workflow import Workflow, stages_until
from tokengraft.pipeline.evaluate.checks import describe_checks
from tokengraft.pipeline.evaluate.metrics import Metrics
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import keeping
from tokengraft.tasks.plan.keys import FORECAST
from tokengraft.tasks.plan.outlook import describe_budget, describe_outlook
from tokengraft.tasks.plan.preflight import preflight
from tokengraft.tasks.plan.request import Given, RunRequest, read_request
from tokengraft.tasks.report.files import attach_reports
from tokengraft.tasks.report.findings import judge
from tokengraft.tasks.runs.building import explain
from tokengraft.tasks.runs.run import Run, check_name_is_free, save_sweep, stored_cells
from tokengraft.tasks.runs.states import (
    Invocation,
    RunState,
    describe_refusal,
    describe_run,
    describe_sweep,
    failures_in,
    format_seconds,
)
from tokengraft.tasks.store.artifacts import WORKFLOW, Store

if TYPE_CHECKING:
    from tokengraft.pipeline.resources.check import Estimate


class StageFailed(RuntimeError):
    """`result` is what `run` would have returned. Run again to redo only what failed."""

    def __init__(self, message: str, result: RunState) -> None:
        super().__init__(message)
        self.result = result


def run(
    workflow: Given,
    *,
    settings: Mapping[str, Any] | None = None,
    name: str | None = None,
    outputs: str | Path = "outputs",
    until: str | None = None,
    force: str | Sequence[str] = (),
    dry_run: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
) -> RunState:
    """Run what is not cached, write report.html, and describe the run as `tokengraft run --json` does.

    Args:
        workflow: a workflow file, a recipe's name, or a mapping with a file's content.
        settings: dotted workflow keys, which beat `workflow`.

    Raises:
        InputError: the workflow or something that it names is wrong.
        StageFailed: a stage failed for another reason.
    """
    request = read_request(workflow, dict(settings or {}), name)
    forced = [force] if isinstance(force, str) else list(force)
    invocation = Invocation(until, forced, dry_run, workers, scheduler)
    result = start(Store(Path(outputs)), request, invocation)
    if failures := failures_in(result, invocation):
        run_name, stage, failure = failures[0]
        if failure["bad_input"] and "runs" not in result:
            raise InputError(failure["error"])
        raise StageFailed(f"Stage {stage} of {run_name} failed. {failure['error']}", result)
    return result


def start(store: Store, request: RunRequest, invocation: Invocation) -> RunState:
    check_name_is_free(store, request)
    return _proceed(store, request.name, request.cells, invocation, request)


def rerun(store: Store, name: str, invocation: Invocation) -> RunState:
    return _proceed(store, name, stored_cells(store, name), invocation)


def status(store: Store, name: str | None) -> RunState:
    """Of a run, of a sweep, or with no name, of every run."""
    cells = dict.fromkeys(store.names()) if name is None else stored_cells(store, name)
    described = {}
    for cell, workflow in cells.items():
        try:
            described[cell] = describe_run(Run(store, cell, workflow))
        except InputError as error:
            if name in cells:
                raise
            described[cell] = describe_refusal(cell, explain(error))
    if name is None:
        return {"runs": described}
    return described[name] if name in cells else describe_sweep(name, described)


def _proceed(
    store: Store, name: str, cells: Mapping[str, Workflow | None], invocation: Invocation, new: RunRequest | None = None
) -> RunState:
    runs, refused = _planned(store, name, cells, invocation)
    if not invocation.dry_run:
        if new and name not in cells:
            save_sweep(store, new)
        with keeping():
            refused |= _build(runs, invocation, alone=len(cells) == 1)
        store.hashes.save()
    described = {run.name: describe_run(run, invocation.id) for run in runs} | refused
    for run in runs:
        if metrics := described[run.name].get("metrics"):
            described[run.name]["check"] = _verdict(run, metrics)
    result = described[name] if name in cells else describe_sweep(name, {cell: described[cell] for cell in cells})
    if not invocation.dry_run:
        attach_reports(store, result, invocation)
    return result


def _planned(
    store: Store, name: str, cells: Mapping[str, Workflow | None], invocation: Invocation
) -> tuple[list[Run], dict[str, RunState]]:
    """The cells that pass their preflight, and the states of those that do not. If none does, the last refusal."""
    for cell in (name, *cells):
        store.run_folder(cell)  # refuses a bad name before any cell runs
    runs, refused = [], {}
    for cell, workflow in cells.items():
        try:
            run = Run(store, cell, workflow)
            run.force(invocation.force, invocation.id)
            run.stop_after(invocation.until)
            estimate = preflight(run.plan, invocation.until, invocation.workers)
            if estimate and cell == name and (run.plan.is_decided or invocation.dry_run):
                _say_estimate(estimate, invocation)
            is_told = invocation.dry_run and cell == name
            for line in [*describe_outlook(run.plan), *describe_budget(run.plan)] if is_told else ():
                invocation.log(logging.INFO, line)
            runs.append(run)
        except InputError as error:
            refused[cell] = describe_refusal(cell, explain(error))
            if len(refused) == len(cells):
                raise
            invocation.log(logging.INFO, f"{cell} cannot run: {explain(error)}")
    return runs, refused


def _verdict(run: Run, metrics: Metrics) -> Json:
    """What `check` says, and what to do next."""
    made, trained, store = run.plan.result("tokenizer"), run.plan.artifact(run.plan.finals["train"]), run.store
    assert made and trained, "there are scores"
    verdict = judge(metrics, run.plan.inputs.workflow, made.report, trained.report)
    described = describe_checks(verdict.checks) | {"headline": verdict.headline, "training": verdict.training}
    if described["passed"]:
        return described | {"next": f"write it to a folder of its own with {store.command('export', run.name, 'DIR')}."}
    if not verdict.advice:
        return described | {"next": f"see every figure with {store.command('check', run.name)}."}
    reason, settings = verdict.advice[0]
    flags = (word for key, value in settings.items() for word in ("--set", f"{key}={value}"))
    again = store.command("run", os.path.relpath(run.folder / WORKFLOW), "--name", f"{run.name}-2", *flags)
    return described | {"next": f"{reason[0].lower()}{reason[1:-1]}, with {again}."}


def _build(runs: list[Run], invocation: Invocation, alone: bool) -> dict[str, RunState]:
    """Returns the cells that turn out not to work in the mode that was chosen for them."""
    unfinished = [run for run in runs if _has_work(run, invocation)]
    for run in unfinished:
        stages = describe_run(run)["stages"]
        run.reasons = {stage: state["reason"] for stage, state in stages.items() if state["state"] == "stale"}
    with ExitStack() as active:
        for run in runs:
            if run in unfinished or not run.is_saved() or run.has_leftovers():
                active.enter_context(run.activate())
        if not (unfinished := [run for run in runs if _has_work(run, invocation)]):
            return {}
        from tokengraft.tasks.runs.scheduling import schedule

        foreseen = [run for run in unfinished if run.plan.forecast and invocation.until != "corpus"]
        undecided = [run for run in foreseen if not run.plan.is_decided]
        schedule(foreseen, invocation, FORECAST)
        refused = {}
        for run in foreseen:
            try:
                _announce(run, invocation, alone, run in undecided)
            except InputError as error:
                if alone:
                    raise
                refused[run.name] = describe_refusal(run.name, explain(error))
        unfinished = [run for run in unfinished if run.name not in refused]
        _build_until_chosen(unfinished, invocation, alone)
        schedule(unfinished, invocation, invocation.until)
        return refused


def _has_work(run: Run, invocation: Invocation) -> bool:
    return bool(run.plan.unbuilt(invocation.until)) or (run.plan.is_budget_due and invocation.until != "corpus")


def _build_until_chosen(runs: list[Run], invocation: Invocation, alone: bool) -> None:
    """As far as the tokenizer, for the budget; then as far as validation, until that lets a model stand."""
    from tokengraft.tasks.runs.scheduling import schedule

    def say(run: Run, lines: Sequence[str]) -> None:
        for line in lines:
            invocation.log(logging.INFO, line if alone else f"{run.name}: {line}")

    def choose(run: Run) -> bool:
        if has_chosen := run.choose():
            run.force([stage for stage in invocation.force if stage != "corpus"], invocation.id)
            run.save()
        return has_chosen

    stages = stages_until(invocation.until)
    if "tokenizer" not in stages:
        return
    schedule([run for run in runs if run.plan.inputs.workflow.train.budget is None], invocation, "tokenizer")
    for run in runs:
        choose(run)
        if run.plan.inputs.workflow.train.budget:
            say(run, [*describe_budget(run.plan), *run.plan.inputs.retries.reasons])
    for stage in stages:
        on_trial = [run for run in runs if run.plan.validation and run.plan.validation.stage == stage]
        while on_trial:
            schedule(on_trial, invocation, stage)
            said = {run: len(run.plan.inputs.retries.reasons) for run in on_trial}
            on_trial = list(filter(choose, on_trial))
            for run in on_trial:
                say(run, run.plan.inputs.retries.reasons[said[run] :])


def _announce(run: Run, invocation: Invocation, alone: bool, was_undecided: bool) -> None:
    """After the forecast: plan again in the mode that it chose, and say what to expect."""
    run.follow_forecast()
    if run.plan.is_decided and was_undecided:
        run.force([stage for stage in invocation.force if stage != "corpus"], invocation.id)
        estimate = preflight(run.plan, invocation.until, invocation.workers)
        if estimate and alone:
            _say_estimate(estimate, invocation)
        run.save()
    for line in describe_outlook(run.plan) if run.plan.is_decided else ():
        invocation.log(logging.INFO, line if alone else f"{run.name}: {line}")


def _say_estimate(estimate: "Estimate", invocation: Invocation) -> None:
    sizes = {"memory": estimate["host_gb"], "GPU memory": estimate["gpu_gb"]}
    sizes |= {"disk": estimate["disk_gb"], "download": estimate["download_gb"]}
    needs = [f"{size} GB {title}" for title, size in sizes.items() if size]
    needs += [f"about {format_seconds(estimate['seconds'])}"] if estimate["seconds"] else []
    invocation.log(logging.INFO, f"Estimate: {', '.join(needs)}")
