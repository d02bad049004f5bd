"""What a run made, by its run.json and the manifests alone: no input, no Hub and no plan has a say in it."""

from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.preflight import refuse_missing
from tokengraft.tasks.runs import Run, command, existing_record, run_folder
from tokengraft.tasks.source_copy import source_folder
from tokengraft.tasks.states import describe_made, describe_run
from tokengraft.tasks.step import STAGES, check_stage
from tokengraft.tasks.store import Artifact, Store


class Record:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name, self.folder = store, name, run_folder(store, name)
        self.content = existing_record(store, name)
        self.workflow = build_workflow(self.content["workflow"], {})
        self._whole: dict[str, Artifact] = {}

    @property
    def source_pin(self) -> Pin:
        return Pin(**self.content["inputs"]["pins"][self.workflow.model])

    def source_folder(self) -> Path | None:
        """With the source's tokenizer and licence as the run saw them, if they are anywhere on this machine."""
        fingerprint = self.content["inputs"]["fingerprints"]["model.tokenizer"]
        return source_folder(self.store, self.content["source"], self.source_pin, fingerprint)

    def step_of(self, name: str) -> str:
        """The step whose artifact is this stage's folder. A step's name stands for itself."""
        return self.content["finals"].get(name, name)

    def has(self, name: str) -> bool:
        return self.step_of(name) in self.content["made"]

    def artifact(self, name: str) -> Artifact | None:
        """Of a stage or a step. None if the run has not made it, and a refusal if it has been damaged since."""
        if not self.has(name):
            return None
        key = self.content["artifacts"][self.step_of(name)]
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
        names = [name for name, own in self.content["made"].items() if own == stage]
        return {name: found for name in names if (found := self.artifact(name))}

    def describe(self) -> Json:
        """As `status --json` did when the run last worked."""
        made = {stage: self.steps_of(stage) for stage in STAGES}
        done = {stage: self.artifact(stage) for stage in STAGES}
        return describe_made(self.name, made, done, {} if all(done.values()) else self._present_states())

    def rerun(self, *flags: str) -> str:
        return command(self.store, "rerun", self.name, *flags)

    def earlier_model(self) -> str:
        """A sentence to end a refusal with, or nothing."""
        kept = sorted(self.folder.glob("earlier/*/model"), key=lambda link: link.lstat().st_mtime_ns)
        return f" An earlier model of this name is {kept[-1]}." if kept else ""

    def _present_states(self) -> Json:
        """Only the plan can tell why a stage is not made yet."""
        with suppress(InputError):
            return describe_run(Run(self.store, self.name))["stages"]
        return {}

    def _damage(self, key: str) -> str:
        folder = self.store.artifacts / key
        damage = self.store.damage(key)
        problem = f"{folder}/{damage}" if damage else f"{folder} was deleted"
        self.store.hashes.save()  # so that the rerun sees what only reading the file again has shown
        message = f"The run {self.name} is damaged: {problem}; restore it, or make it again with {self.rerun()}."
        try:
            refuse_missing(Run(self.store, self.name).plan, None)
        except InputError as error:
            return f"{message} Before that can work: {error}"
        return message
