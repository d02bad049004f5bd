"""A run as it stands now: its workflow and its plan, and keeping its folder in step with the store."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, write_json
from tokengraft.tasks.inputs import read_inputs
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.request import resolved
from tokengraft.tasks.run_folder import add_earlier_model, join_logs, link_target, set_link, write_workflow
from tokengraft.tasks.run_json import PREVIOUS_FIELDS, DamagedRecord, existing_record, has_model, read_record, standing
from tokengraft.tasks.source_copy import copy_source
from tokengraft.tasks.step import STAGES
from tokengraft.tasks.store import FORMAT, LOG, PAGE, RECORD, WORKFLOW, Artifact, Store, WorkFolder


class Run:
    def __init__(self, store: Store, name: str, workflow: Workflow | None = None) -> None:
        """With no workflow, the stored run. Nothing is written until `activate`."""
        self.store, self.name, self.folder = store, name, store.run_folder(name)
        self.record = existing_record(store, name) if workflow is None else {}
        with suppress(DamagedRecord):
            self.record = self.record or read_record(store, name)
        self.workflow = workflow or self._stored_workflow()
        recorded = build_workflow(self.record["workflow"], {}) if workflow is None else None
        asked = self.workflow.tokenizer
        # Until the forecast is made, `auto` stands for the mode that puts the fewest limits on the other keys.
        assumed = self.workflow.in_mode(asked.modes[0]) if asked.mode == "auto" else self.workflow
        inputs = read_inputs(assumed, store.hashes, self.record.get("inputs", {}), recorded)
        inputs.is_auto = asked.mode == "auto"
        self.plan = Plan(inputs, store, dict(self.record.get("generations", {})))
        self.follow_forecast()
        self.forced: set[str] = set()
        self.failures: dict[str, Json] = {}
        """By step. They are kept in memory too, since a full disk has no room for failure.json."""
        self.reasons: dict[str, str] = {}
        """By stage: why this command found it stale."""
        self.stops_before_train: bool = self.record.get("stops_before_train", False)
        self.source: str | None = self.record.get("source")

    def follow_forecast(self) -> None:
        plan = self.plan
        if plan.inputs.is_auto and plan.forecast and (found := plan.artifact(plan.forecast)):
            inputs = replace(plan.inputs, workflow=self.workflow.in_mode(found.report["best"]))
            self.plan = Plan(inputs, self.store, plan.generations)

    def stop_after(self, until: str | None) -> None:
        """An `until` before `init` asks for no model, so it does not give up a trained one."""
        is_earlier = until in STAGES[: STAGES.index("init")]
        keeps_trained = self._last_trained() and not self.stops_before_train
        self.stops_before_train = until == "init" or (is_earlier and not keeps_trained)

    def _last_trained(self) -> Path | None:
        if not self.record:  # it may be damaged
            return link_target(self.folder / "train")
        step = self.record["finals"]["train"]
        key = self.record["artifacts"].get(step) if step != self.record["finals"]["init"] else None
        return self.store.artifacts / key if key else None

    def model(self) -> Artifact | None:
        """What `model` links to. Unless asked to, it never goes back from a trained model to an initialized one."""
        accepts_init = self.stops_before_train or not self._last_trained()
        return self.plan.result("train") or (self.plan.result("init") if accepts_init else None)

    def keep_source(self) -> None:
        if self.plan.result("tokenizer"):
            inputs = self.plan.inputs
            with suppress(OSError):  # readers then look for the source itself
                key = copy_source(self.store, inputs.pin("model"), inputs.fingerprints["model.tokenizer"])
                self.source = key or self.source

    def would_lose_nothing(self) -> bool:
        """Whether `save` would keep all that the run has made: no input, setting or release has made a step stale."""
        now = self._current_record()
        return all(
            name in now["made"] and now["artifacts"][name] == self.record["artifacts"][name]
            for name in self.record["made"]
        )

    def _stored_workflow(self) -> Workflow:
        path = self.folder / WORKFLOW
        content = read_workflow_file(path) if path.exists() else self.record["workflow"]
        workflow = resolved(build_workflow(content, {}), self.folder, set())
        origin = Path(workflow.train.origin or "")
        # train.from may name a model in this store, which has moved along with it.
        if origin.parent.name == self.store.artifacts.name and not origin.exists():
            moved = (self.store.artifacts / origin.name).resolve()
            if moved.exists() or self.record.get("workflow", {}).get("train", {}).get("from") == str(moved):
                return workflow.model_copy(update={"train": workflow.train.model_copy(update={"origin": str(moved)})})
        return workflow

    def _has_stored_workflow(self) -> bool:
        """Whether workflow.yaml holds this workflow. Users may edit that file, so run.json cannot say."""
        try:
            return (self.folder / WORKFLOW).exists() and self._stored_workflow() == self.workflow
        except (InputError, OSError):
            return False

    def force(self, stages: Sequence[str], mark: str) -> None:
        """Give these stages' steps keys of their own, so that what other runs link to stays as it is."""
        self.forced = set(stages)
        for stage in sorted(stages, key=STAGES.index):
            for step in self.plan.steps_of(stage):
                # A fresh plan each time, since a step's recipe holds its parents' marks.
                plan = Plan(self.plan.inputs, self.store, self.plan.generations)
                plan.generations[plan.recipe(plan.steps[step.name])] = f".{mark}"
        self.plan = Plan(self.plan.inputs, self.store, self.plan.generations)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Store the run and mark it as running. Several processes may work on it, if they agree on its workflow."""
        with self.store.locks.hold(self.folder / ".active" / uuid.uuid4().hex):
            with self.store.locks.guard:
                if not self._has_stored_workflow():
                    if self.store.processes_running(self.name) > 1 and (self.folder / WORKFLOW).exists():
                        raise InputError(
                            f"The run {self.name} is running with other settings; wait for it, or set --name."
                        )
                    write_workflow(self.folder, self.workflow.model_dump(mode="json"))
                self.plan.forget()  # until now, gc was free to take what the plan had found
                self.save()
            try:
                yield
            finally:
                self.save()

    def save(self) -> None:
        """Bring the folder up to date with the store. It writes nothing if nothing has changed."""
        with self.store.locks.guard:
            record = self._current_record()
            self._keep_earlier_model()
            if record != self.record:
                self._write(record)
            for name, target in self._links().items():
                set_link(self.folder / name, target)
            self._copy_logs()
            for work in self._leftovers():
                if not self.store.locks.is_held(work.lock):
                    shutil.rmtree(work.folder, ignore_errors=True)
        self.store.hashes.save()

    def _leftovers(self) -> list[WorkFolder]:
        """Work folders of finished steps, as a process killed just after publishing leaves them."""
        keys = [found.folder.name for step in self.plan.steps.values() if (found := self.plan.artifact(step))]
        return [work for work in map(self.store.work_folder, keys) if work.folder.exists()]

    def has_leftovers(self) -> bool:
        return bool(self._leftovers()) or (self.folder / ".active").exists()

    def is_saved(self) -> bool:
        return (
            self._current_record() == self.record
            and self._has_stored_workflow()
            and all(link_target(self.folder / name) == target for name, target in self._links().items())
        )

    def _current_record(self) -> Json:
        plan = self.plan
        made = {name: found for name, step in plan.steps.items() if (found := plan.artifact(step))}
        artifacts = {name: key for name, key in self.record.get("artifacts", {}).items() if name in plan.steps}
        artifacts |= {name: found.folder.name for name, found in made.items()}
        recipes = set(map(plan.recipe, plan.steps.values()))
        record: Json = {
            "format": FORMAT,
            "workflow": self.workflow.model_dump(mode="json"),
            "inputs": plan.inputs.record(),
            "generations": {recipe: mark for recipe, mark in plan.generations.items() if recipe in recipes},
            "artifacts": artifacts,
            "made": {name: plan.steps[name].stage for name in made},
            "finals": {stage: step.name for stage, step in plan.finals.items()},
            "stops_before_train": self.stops_before_train and plan.finals["train"].name not in made,
            "source": self.source,
        }
        # Until a rerun has a model of its own, the same workflow's last one is what the run has made.
        is_same = record["workflow"] == self.record.get("workflow")
        if is_same and not has_model(record) and has_model(last := standing(self.record)):
            record["previous"] = {field: last[field] for field in PREVIOUS_FIELDS}
        return record

    def _write(self, record: Json) -> None:
        write_json(self.folder / RECORD, record)
        now, before = standing(record), standing(self.record)
        if any(now[field] != before.get(field) for field in ("workflow", "artifacts", "made")):
            (self.folder / PAGE).unlink(missing_ok=True)
        self.record = record

    def _links(self) -> dict[str, Path | None]:
        found = {stage: self.plan.result(stage) for stage in STAGES} | {"model": self.model()}
        return {name: artifact.folder if artifact else None for name, artifact in found.items()}

    def _keep_earlier_model(self) -> None:
        """A trained model that the name is about to lose is kept under earlier/."""
        trained, current = self._last_trained(), self._links()["train"]
        kept = {link_target(link): link.parent for link in self.folder.glob("earlier/*/model")}
        if current and current in kept:  # it was only waiting for a damaged parent, or the name has gone back to it
            shutil.rmtree(kept[current])
        if trained and trained != current and trained not in kept and self.store.find(trained.name):
            workflow = self.record.get("workflow") or self.workflow.model_dump(mode="json")
            add_earlier_model(self.folder, trained, workflow)

    def _copy_logs(self) -> None:
        for stage in STAGES:
            keys = filter(None, map(self.plan.key, self.plan.steps_of(stage)))
            logs = [folder / key / LOG for key in keys for folder in (self.store.artifacts, self.store.work)]
            join_logs(logs, self.folder / "logs" / f"{stage}.log")
