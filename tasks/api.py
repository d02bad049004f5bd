"""Running, rerunning and asking after runs and sweeps."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.commission import Commission
from tokengraft.tasks.error_messages import explain
from tokengraft.tasks.preflight import preflight
from tokengraft.tasks.request import Given, Request, read_request
from tokengraft.tasks.runs import Run, run_folder
from tokengraft.tasks.states import describe_refusal, describe_run, describe_sweep, failures_in
from tokengraft.tasks.step import check_stage
from tokengraft.tasks.store import Store
from tokengraft.tasks.sweeps import check_name_is_free, save_sweep, stored_cells


class StageFailed(RuntimeError):
    """`result` is what `run` would have returned. Run again to redo only what failed."""

    def __init__(self, message: str, result: Json) -> None:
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
) -> Json:
    """Run what is not cached, and describe the run as `tokengraft run --json` does. No report page is written.

    Args:
        workflow: a workflow file, a recipe's name, or a mapping with a file's content.
        settings: dotted workflow keys, which beat `workflow`.

    Raises:
        InputError: the workflow or something that it names is wrong.
        StageFailed: a stage failed for another reason.
    """
    request = read_request(workflow, dict(settings or {}), name)
    forced = [force] if isinstance(force, str) else list(force)
    result = start(Store(Path(outputs)), request, Commission(until, workers, scheduler), forced, dry_run)
    if not dry_run and (failures := failures_in(result, until)):
        run_name, stage, failure = failures[0]
        if failure["bad_input"] and "runs" not in result:
            raise InputError(failure["error"])
        raise StageFailed(f"Stage {stage} of {run_name} failed. {failure['error']}", result)
    return result


def start(store: Store, request: Request, commission: Commission, force: list[str], dry_run: bool) -> Json:
    check_name_is_free(store, request)
    return _proceed(store, request.name, request.cells, commission, force, dry_run, request)


def rerun(store: Store, name: str, commission: Commission, force: list[str], dry_run: bool) -> Json:
    return _proceed(store, name, stored_cells(store, name), commission, force, dry_run, None)


def status(store: Store, name: str) -> Json:
    cells, described = stored_cells(store, name), {}
    for cell, workflow in cells.items():
        try:
            described[cell] = describe_run(stored := Run(store, cell, workflow))
            # Another run may have built what this one lacked. Then only its links are missing.
            is_trained = workflow is None and described[cell]["stages"]["train"]["state"] == "done"
            if is_trained and not stored.is_saved() and stored.would_lose_nothing():
                with suppress(OSError):
                    stored.save()
        except InputError as error:
            if name in cells:
                raise
            described[cell] = describe_refusal(cell, explain(error))
    return described[name] if name in cells else describe_sweep(name, described)


def _check(run: Run, commission: Commission) -> None:
    if run.plan.is_complete(commission.until):
        return
    if estimate := preflight(run.plan, commission.until, commission.workers):
        commission.observer.estimate(run.name, estimate)


def _proceed(
    store: Store,
    name: str,
    cells: Mapping[str, Workflow | None],
    commission: Commission,
    force: list[str],
    dry_run: bool,
    request: Request | None,
) -> Json:
    _check_options(commission, force)
    for cell in (name, *cells):
        run_folder(store, cell)
    runs, refused = [], {}
    for cell, workflow in cells.items():
        try:
            runs.append(Run(store, cell, workflow))
            runs[-1].force(force, commission.invocation)
            runs[-1].aim_at(commission.until)
            _check(runs[-1], commission)
        except InputError as error:
            runs = [run for run in runs if run.name != cell]
            refused[cell] = describe_refusal(cell, explain(error))
            if len(refused) == len(cells):
                raise
            commission.observer.refusal(cell, explain(error))
    if not dry_run:
        if request and name not in cells:
            save_sweep(store, request)
        _carry_out(runs, commission)
    described = {run.name: describe_run(run, commission.invocation) for run in runs} | refused
    return described[name] if name in cells else describe_sweep(name, {cell: described[cell] for cell in cells})


def _check_options(commission: Commission, force: list[str]) -> None:
    for stage in (*force, *filter(None, [commission.until])):
        check_stage(stage)
    if commission.workers < 1:
        raise InputError(f"workers is {commission.workers}; set it to 1 or more.")


def _carry_out(runs: list[Run], commission: Commission) -> None:
    unfinished = [run for run in runs if not run.plan.is_complete(commission.until)]
    for run in unfinished:
        stages = describe_run(run)["stages"]
        run.reasons = {stage: state["reason"] for stage, state in stages.items() if state["state"] == "stale"}
    with ExitStack() as active:
        for run in runs:
            if run in unfinished or not run.is_saved() or run.has_leftovers():
                active.enter_context(run.activate())
                active.callback(run.keep_source)
        if unfinished := [run for run in runs if not run.plan.is_complete(commission.until)]:
            from tokengraft.tasks.scheduling import carry_out

            carry_out(unfinished, commission)
    if runs:
        runs[0].store.hashes.save()
