"""The Luigi tasks: one for each step, and one for a whole run."""

from functools import cached_property
from pathlib import Path
from typing import Any

import luigi

from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks import api
from tokengraft.tasks.building import build_step, describe_failure
from tokengraft.tasks.commission import Commission
from tokengraft.tasks.request import read_request
from tokengraft.tasks.runs import Run, run_folder
from tokengraft.tasks.states import step_failure
from tokengraft.tasks.step import Step
from tokengraft.tasks.store import Store
from tokengraft.tasks.worker import build_in_own_process


class BuildStep(luigi.Task):
    """Its identity is the step's recipe, so runs that share a step share the task."""

    task_namespace = "tokengraft"
    kind = luigi.Parameter()
    identity = luigi.Parameter()
    # Luigi reuses an instance whose parameters are equal; these keep each run's instances apart.
    asked_by = luigi.Parameter(significant=False)

    owner_run: Run
    step: Step
    commission: Commission

    @classmethod
    def of(cls, run: Run, step: Step, commission: Commission) -> "BuildStep":
        asked_by = f"{run.name} {step.name} {commission.invocation}"
        task = cls(kind=step.kind, identity=run.plan.identity(step), asked_by=asked_by)
        task.owner_run, task.step, task.commission = run, step, commission
        return task

    def requires(self) -> list["BuildStep"]:
        return [self.of(self.owner_run, need.step, self.commission) for need in self.step.parents.values()]

    @property
    def priority(self) -> int:
        """Steps run in the plan's order, so that a bad corpus is found before a model is loaded."""
        return -self.owner_run.plan.goals(None).index(self.step)

    def complete(self) -> bool:
        return self.owner_run.plan.artifact(self.step) is not None

    def run(self) -> None:
        run, step, commission = self.owner_run, self.step, self.commission
        wanting = [other for other in commission.runs if self.identity in other.plan.identities]
        if wanting and all(has_just_failed(other, commission) for other in wanting):
            raise ChildProcessError("Every run that needs this step has failed.")
        try:
            with commission.observer.step(run.name, step):
                if commission.workers > 1:
                    build_in_own_process(run, step, commission)
                else:
                    build_step(run.plan, step, {"run": run.name, "invocation": commission.invocation})
        except (Exception, SystemExit) as error:
            run.failures[step.name] = describe_failure(error)
            raise ChildProcessError(str(error)) from error
        for other in wanting if commission.workers == 1 else ():  # a fork may not use its parent's locks
            other.save()


def has_just_failed(run: Run, commission: Commission) -> bool:
    """Here or in another process, since the command began. Such a run goes no further."""
    failures = [step_failure(run, step) for step in run.plan.goals(commission.until)]
    return any(one.get("time", 0) > commission.began and not one.get("interrupted") for one in failures)


class Transplant(luigi.Task):
    """A run, to require from your own pipeline. Its output is the run's `model` folder, or that of stage `until`."""

    task_namespace = "tokengraft"
    workflow = luigi.Parameter(default="", description="a workflow file or a recipe's name")
    settings = luigi.DictParameter(default={}, description="dotted workflow keys, which beat the file")
    name = luigi.OptionalParameter(default=None)
    outputs = luigi.Parameter(default="outputs")
    until = luigi.OptionalParameter(default=None)

    @cached_property
    def _request(self) -> Any:
        request = read_request(self.workflow or None, luigi.freezing.recursively_unfreeze(self.settings), self.name)
        if list(request.cells) != [request.name]:
            raise InputError("A Transplant task is one run; remove the matrix, and require a task for each cell.")
        return request

    def _current(self) -> Run:
        return Run(Store(Path(self.outputs)), self._request.name, self._request.cells[self._request.name])

    def complete(self) -> bool:
        run = self._current()
        return run.plan.is_complete(self.until) and run.is_saved()

    def run(self) -> None:
        workflow = self._request.cells[self._request.name].model_dump(mode="json")
        api.run(workflow, name=self._request.name, outputs=self.outputs, until=self.until)

    def output(self) -> luigi.LocalTarget:
        return luigi.LocalTarget(run_folder(Store(Path(self.outputs)), self._request.name) / (self.until or "model"))
