"""A step makes one artifact. A stage, which is what users see, is one or more steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokengraft.pipeline.config.workflow import STAGES, Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.steps.inputs import Inputs


def check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise InputError(f"There is no stage {stage!r}; choose from {', '.join(STAGES)}.")


@dataclass(frozen=True)
class Job:
    """What a step's `build` works with."""

    inputs: Inputs
    parents: dict[str, Path]
    out: Path
    checkpoints: Path
    """Outlives a failure."""
    run_folder: Path

    @property
    def workflow(self) -> Workflow:
        return self.inputs.workflow.model_copy(update={"precision": self.inputs.precision})


@dataclass(frozen=True)
class Need:
    step: "Step"
    files: tuple[str, ...] = ("*",)
    """The parent's files that the child reads. Only these are in the child's key."""


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    """`KIND`, or `KIND:WHICH` where a run has several of a kind."""
    stage: str
    build: Callable[[Job], Json]
    """Writes into `job.out` and returns a report. It imports the science itself, so that planning stays quick."""
    version: int = 1
    """Raise it when the same ingredients would give another result."""
    settings: Json = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what it reads from outside `outputs/`, by workflow key."""
    parents: dict[str, Need] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def ingredients(self) -> Json:
        return {"kind": self.kind, "version": self.version, "settings": self.settings, "inputs": self.inputs}
