"""The runs that names on the command line stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json, read_json
from tokengraft.tasks.runs import Run
from tokengraft.tasks.states import describe_refusal, describe_run
from tokengraft.tasks.store import Artifact, Store
from tokengraft.tasks.sweeps import stored_cells


@dataclass(frozen=True)
class Subject:
    name: str
    description: Json
    """As `status --json` gives it."""
    workflow: Workflow | None
    run: Run | None = None
    """None for a sweep's cell that was refused before it began."""

    @property
    def metrics(self) -> Json:
        return self.description.get("metrics", {})

    def artifact(self, name: str) -> Artifact | None:
        """Of a stage or a step, if the run has it and it is done."""
        step = self.run and (self.run.plan.finals.get(name) or self.run.plan.steps.get(name))
        return self.run.plan.artifact(step) if self.run and step else None

    def read(self, name: str, file: str = "report.json") -> Json:
        """Empty if there is no such artifact or file."""
        return read_json(found.folder / file) if (found := self.artifact(name)) else {}


def find_subjects(store: Store, names: Sequence[str]) -> list[Subject]:
    """A sweep stands for its cells. Each run comes once."""
    cells = {cell: workflow for name in names for cell, workflow in stored_cells(store, name).items()}
    subjects = []
    for cell, workflow in cells.items():
        try:
            run = Run(store, cell, workflow).as_made()
            subjects.append(Subject(cell, describe_run(run), run.workflow, run))
        except InputError as error:
            if cell in names:
                raise
            subjects.append(Subject(cell, describe_refusal(cell, str(error)), workflow))
    return subjects
