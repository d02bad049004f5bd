"""The runs that names on the command line stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.tasks.records import Record
from tokengraft.tasks.runs import RECORD, Run, run_folder
from tokengraft.tasks.states import describe_made, describe_refusal
from tokengraft.tasks.store import Artifact, Store
from tokengraft.tasks.sweeps import stored_cells


@dataclass(frozen=True)
class Subject:
    name: str
    description: Json
    """As `Record.describe` gives it."""
    workflow: Workflow | None
    record: Record | None = None
    """None for a sweep's cell that never began."""

    @property
    def metrics(self) -> Json:
        return self.description.get("metrics", {})

    def artifact(self, name: str) -> Artifact | None:
        """Of a stage or a step, if the run has made it."""
        return self.record.artifact(name) if self.record else None

    def read(self, name: str, file: str = "report.json") -> Json:
        """Empty if there is no such artifact or file."""
        return read_json(found.folder / file) if (found := self.artifact(name)) else {}


def find_subjects(store: Store, names: Sequence[str]) -> list[Subject]:
    """A sweep stands for its cells. Each run comes once."""
    cells = {cell: workflow for name in names for cell, workflow in stored_cells(store, name).items()}
    subjects = []
    for cell, workflow in cells.items():
        if cell in names or (run_folder(store, cell) / RECORD).exists():
            record = Record(store, cell)
            subjects.append(Subject(cell, record.describe(), record.workflow, record))
        else:
            subjects.append(Subject(cell, _describe_unbegun(store, cell, workflow), workflow))
    return subjects


def _describe_unbegun(store: Store, cell: str, workflow: Workflow | None) -> Json:
    try:
        Run(store, cell, workflow)
    except InputError as error:
        return describe_refusal(cell, str(error))
    return describe_made(cell, {}, {}, {})
