"""A whole run as a Luigi task, for users' own pipelines."""

from functools import cached_property
from pathlib import Path

import luigi

from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks import api
from tokengraft.tasks.plan.request import RunRequest, read_request
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.store.artifacts import Store


class Transplant(luigi.Task):
    """A run, to require from your own pipeline. Its output is the run's `model` folder, or that of stage `until`."""

    task_namespace = "tokengraft"
    workflow = luigi.Parameter(default="", description="a workflow file or a recipe's name")
    settings = luigi.DictParameter(default={}, description="dotted workflow keys, which beat the file")
    name = luigi.OptionalParameter(default=None)
    outputs = luigi.Parameter(default="outputs")
    until = luigi.OptionalParameter(default=None)

    @cached_property
    def _request(self) -> RunRequest:
        request = read_request(self.workflow or None, luigi.freezing.recursively_unfreeze(self.settings), self.name)
        if list(request.cells) != [request.name]:
            raise InputError("A Transplant task is one run; remove the matrix, and require a task for each cell.")
        return request

    def complete(self) -> bool:
        """The report is not asked for: a page that cannot be drawn must not hold back what requires the model."""
        run = Run(Store(Path(self.outputs)), self._request.name, self._request.cells[self._request.name])
        return not run.plan.unbuilt(self.until) and run.is_saved()

    def run(self) -> None:
        workflow = self._request.cells[self._request.name].model_dump(mode="json")
        api.run(workflow, name=self._request.name, outputs=self.outputs, until=self.until)

    def output(self) -> luigi.LocalTarget:
        return luigi.LocalTarget(Store(Path(self.outputs)).run_folder(self._request.name) / (self.until or "model"))
