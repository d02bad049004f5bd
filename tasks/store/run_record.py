"""A run's run.json: reading it, whichever release wrote it, and refusing one that is damaged."""

from typing import Self

from pydantic import BaseModel, ValidationError

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import check_format, json_bytes, read_json
from tokengraft.tasks.store.artifacts import FORMAT, RECORD, WORKFLOW, Store
from tokengraft.tasks.store.migrations import upgraded_record
from tokengraft.tasks.store.run_folder import RunFolder


class DamagedRecord(InputError):
    """`run` writes such a record anew, and every other command refuses it."""


class Retries(BaseModel, frozen=True):
    """What a run has changed because a model lost too much on validation text."""

    first_try: str | None = None
    """The recipe of the first model's validation, for which alone the rest holds."""
    reasons: list[str] = []
    """Why each model was given up."""
    loss_scale: float = 1.0
    """What the tokenizer's estimates of loss are multiplied by."""
    is_doubled: bool = False
    """Whether the budget is twice the one that the run first chose."""
    cpu_seconds: float = 0.0
    """Of the steps that were given up."""

    @property
    def shrinks(self) -> int:
        return len(self.reasons) - self.is_doubled


class RecordedInputs(BaseModel):
    precision: str
    scoring_precision: str
    pins: dict[str, Pin]
    fingerprints: dict[str, str]
    mode: str | None = None
    """What `auto` stands for."""
    tokens: int | None = None
    """The budget, if the run chose it."""
    retries: Retries = Retries()


class Outcome(BaseModel):
    """What a run made of its inputs. 0.1.0 wrote only the fields that have no default."""

    inputs: RecordedInputs
    artifacts: dict[str, str]
    """By step, its last key. A stale step keeps that, so that `status` can say what changed."""
    made: dict[str, str] = {}
    """The steps that were done for this workflow and these inputs, each with its stage."""
    finals: dict[str, str] = {}
    """By stage, the step whose artifact is its folder."""
    stops_before_train: bool = False
    """The initialized model is what was asked for, and not what a failure left."""
    source: str | None = None
    """The key of the source's copy."""

    @property
    def has_model(self) -> bool:
        return self.key_of("init" if self.stops_before_train else "train") is not None

    def key_of(self, name: str) -> str | None:
        """Of a stage or a step, if it was made."""
        step = self.finals.get(name, name)
        return self.artifacts[step] if step in self.made else None


class RunRecord(Outcome):
    workflow: Workflow
    generations: dict[str, str]
    """The mark of each forced step, by its recipe."""
    is_undecided: bool = False
    """`auto` had yet to choose a mode."""
    previous: Outcome | None = None
    """Of when the run last had a model, while a rerun has yet to make one."""

    @classmethod
    def blank(cls, workflow: Workflow) -> Self:
        """Of a run that has not begun."""
        inputs = RecordedInputs(precision="", scoring_precision="", pins={}, fingerprints={})
        return cls(workflow=workflow, inputs=inputs, artifacts={}, generations={})

    @property
    def standing(self) -> Outcome:
        """What readers are shown."""
        return self.previous or Outcome(**{name: getattr(self, name) for name in Outcome.model_fields})

    @property
    def keys(self) -> list[str]:
        """All that it names, the newest first."""
        return [key for one in (self, self.standing) for key in (*one.artifacts.values(), one.source) if key]

    def as_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        return json_bytes({"format": FORMAT, "workflow": content["workflow"]} | content)


def read_record(store: Store, name: str) -> RunRecord | None:
    folder = store.run_folder(name)
    if not (folder / RECORD).exists():
        return None
    try:
        stored = read_json(folder / RECORD)
    except InputError:
        raise _damaged(store, name, "is not valid JSON") from None
    check_format(stored, FORMAT, folder / RECORD)
    try:
        record = RunRecord.model_validate(stored)
    except ValidationError:
        raise _damaged(store, name, "was edited") from None
    is_whole = all(one.made.keys() <= one.artifacts.keys() for one in (record, record.standing))
    if record.workflow.model not in record.inputs.pins or not is_whole:
        raise _damaged(store, name, "was edited")
    is_copy = RunFolder(store, name).show_copies(record.keys)
    upgraded = upgraded_record(store, folder, stored, is_copy)
    return record if upgraded == stored else RunRecord.model_validate(upgraded)


def existing_record(store: Store, name: str) -> RunRecord:
    if record := read_record(store, name):
        return record
    if (store.run_folder(name) / WORKFLOW).exists():
        raise _damaged(store, name, "was deleted")
    known = ", ".join(store.names()[:20])
    mend = f"choose from {known}" if known else "start one with `tokengraft run`, or set --outputs"
    raise InputError(f"There is no run named {name!r} in {store.outputs}; {mend}.")


def _damaged(store: Store, name: str, problem: str) -> DamagedRecord:
    folder = store.run_folder(name)
    mend = store.command("run", str(folder / WORKFLOW), f"--name={name}")
    return DamagedRecord(
        f"The run {name} is damaged: {folder / RECORD} {problem}; restore it, or write it again with {mend}."
    )
