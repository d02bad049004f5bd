"""What a run made, read from its run.json and the manifests alone, whatever has become of its inputs."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

from tokengraft.pipeline.config.workflow import STAGES, Workflow, check_stage
from tokengraft.pipeline.evaluate.metrics import Metrics
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.tasks.plan.preflight import refuse_missing
from tokengraft.tasks.runs.run import Run, stored_cells
from tokengraft.tasks.runs.source_copy import source_folder
from tokengraft.tasks.runs.states import RunState, StageState, cost_of, describe_refusal, describe_run, worst
from tokengraft.tasks.store.artifacts import REPORT, Artifact, Store
from tokengraft.tasks.store.run_record import RunRecord, existing_record

log = logging.getLogger(__name__)


class Record:
    def __init__(self, store: Store, name: str, unbegun: Workflow | None = None) -> None:
        """`unbegun` is the workflow of a sweep's cell that has no folder. Such a run has made nothing."""
        self.store, self.name, self.folder, self.unbegun = store, name, store.run_folder(name), unbegun
        record = RunRecord.blank(unbegun) if unbegun else existing_record(store, name)
        if record.previous:
            log.warning("The last rerun of %s has made no model, so this is the run as it was before.", name)
        self.outcome = record.standing
        self.workflow = record.workflow.in_mode(self.outcome.inputs.mode or record.workflow.tokenizer.mode)
        if tokens := self.outcome.inputs.tokens:
            self.workflow = self.workflow.with_tokens(tokens)
        self._whole: dict[str, Artifact] = {}

    @property
    def source_pin(self) -> Pin:
        return self.outcome.inputs.pins[self.workflow.model]

    def source_folder(self) -> Path | None:
        """With the source's tokenizer and licence as the run saw them, if they are anywhere on this machine."""
        fingerprint = self.outcome.inputs.fingerprints["model.tokenizer"]
        return source_folder(self.store, self.outcome.source, self.source_pin, fingerprint)

    def has(self, name: str) -> bool:
        return self.outcome.key_of(name) is not None

    def artifact(self, name: str) -> Artifact | None:
        """Of a stage or a step. None if the run has not made it, and a refusal if it has been damaged since."""
        if not (key := self.outcome.key_of(name)):
            return None
        if key not in self._whole:
            if not (found := self.store.find(key)):
                raise InputError(self._damage(key))
            self._whole[key] = found
        return self._whole[key]

    def finished(self, stage: str) -> Artifact:
        check_stage(stage)
        if not (artifact := self.artifact(stage)):
            raise InputError(f"Stage {stage} of {self.name} is not done; run {self.rerun()}.{self.earlier_model()}")
        return artifact

    def steps_of(self, stage: str) -> dict[str, Artifact]:
        names = [name for name, own in self.outcome.made.items() if own == stage]
        return {name: found for name in names if (found := self.artifact(name))}

    def read(self, name: str, file: str = REPORT) -> Json:
        """A file of a stage or a step. Empty if there is no such artifact or file."""
        return read_json(found.folder / file) if (found := self.artifact(name)) else {}

    @cached_property
    def metrics(self) -> Metrics:
        return cast(Metrics, self.read("eval", "metrics.json"))

    @cached_property
    def description(self) -> RunState:
        """As `status --json` gave it when the run last worked."""
        present, stages = {} if all(map(self.has, STAGES)) else self._present_states(), {}
        for stage in STAGES:
            steps, state = self.steps_of(stage), present.get(stage, {})
            if self.has(stage):
                state = StageState(state="done", skipped=not steps)
            elif state.get("state") not in ("running", "failed"):
                state = StageState(state="pending")
            stages[stage] = state | cost_of(steps.values())
        return RunState(state=worst(stage["state"] for stage in stages.values()), stages=stages)

    def rerun(self, *flags: str) -> str:
        return self.store.command("rerun", self.name, *flags)

    def earlier_model(self) -> str:
        """A sentence to end a refusal with, or nothing."""
        kept = sorted(self.folder.glob("earlier/*/model"), key=lambda link: link.lstat().st_mtime_ns)
        return f" An earlier model of this name is {kept[-1]}." if kept else ""

    def _present_states(self) -> dict[str, StageState]:
        """Only the plan can tell why a stage is not made yet."""
        try:
            run = Run(self.store, self.name, self.unbegun)
            return {} if self.unbegun else describe_run(run)["stages"]
        except InputError as error:
            return describe_refusal(self.name, str(error))["stages"] if self.unbegun else {}

    def _damage(self, key: str) -> str:
        folder = self.store.folder(key)
        damage = self.store.damage(folder)
        problem = f"{folder}/{damage}" if damage else f"{folder} was deleted"
        message = f"The run {self.name} is damaged: {problem}; restore it, or make it again with {self.rerun()}."
        try:
            refuse_missing(Run(self.store, self.name).plan, None)
        except InputError as error:
            return f"{message} Before that can work: {error}"
        return message


def find_records(store: Store, names: Sequence[str]) -> list[Record]:
    """A sweep stands for its cells. Each run comes once."""
    cells = {cell: workflow for name in names for cell, workflow in stored_cells(store, name).items()}
    begun = {*names, *store.names()}
    return [Record(store, cell, None if cell in begun else workflow) for cell, workflow in cells.items()]
