"""A run or a sweep as it stands now: its workflow and its plan, and keeping its folder in step with the store."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tokengraft.pipeline.config.workflow import STAGES, Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, json_bytes, read_json
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.plan.request import Request, resolved
from tokengraft.tasks.runs.source_copy import copy_source
from tokengraft.tasks.steps.inputs import read_inputs
from tokengraft.tasks.store.artifacts import (
    FORMAT,
    LOG,
    PAGE,
    RECORD,
    SWEEP,
    WORKFLOW,
    Artifact,
    Store,
    WorkFolder,
    check_format,
)
from tokengraft.tasks.store.migrations import (
    PREVIOUS_FIELDS,
    DamagedRecord,
    existing_record,
    has_model,
    read_record,
    standing,
)
from tokengraft.tasks.store.ownership import is_held
from tokengraft.tasks.store.run_folder import RunFolder

# outputs/runs/NAME/sweep.json: the cells of a matrix, each of which is a run of its own.


def check_name_is_free(store: Store, request: Request) -> None:
    """A run may replace a run, and a sweep a sweep, but neither may replace the other, nor a user's folder."""
    for name in {request.name, *request.cells}:
        RunFolder(store, name).check_is_ours()
    taken = [name for name in request.cells if (store.run_folder(name) / SWEEP).exists()]
    if request.name not in request.cells and (store.run_folder(request.name) / RECORD).exists():
        taken.append(request.name)
    if taken:
        raise InputError(f"A run and a sweep cannot share the name {taken[0]}; set --name to another.")


def save_sweep(store: Store, request: Request) -> None:
    path = store.run_folder(request.name) / SWEEP
    content = {"format": FORMAT, "cells": {name: cell.model_dump(mode="json") for name, cell in request.cells.items()}}
    if content != read_json(path):
        store.ownership.write(path, json_bytes(content))


def stored_cells(store: Store, name: str) -> dict[str, Workflow | None]:
    """The runs that `name` stands for. None stands for a run's stored workflow, where that is the one to use."""
    path = store.run_folder(name) / SWEEP
    if not isinstance(content := read_json(path), dict) or "format" not in content:
        return {name: None}
    check_format(content, path)
    cells = {cell: build_workflow(given, {}) for cell, given in content["cells"].items()}
    return {
        cell: None if read_record(store, cell).get("workflow") == workflow.model_dump(mode="json") else workflow
        for cell, workflow in cells.items()
    }


# A run as it stands now: its workflow and its plan, and keeping its folder in step with the store.

_DECIDE_THE_MODE = ("model", "corpus", "tokenizer")


class Run:
    def __init__(self, store: Store, name: str, workflow: Workflow | None = None) -> None:
        """With no workflow, the stored run. Nothing is written until `activate`."""
        self.store, self.name, self.folder = store, name, store.run_folder(name)
        self.files = RunFolder(store, name)
        self.record = existing_record(store, name) if workflow is None else {}
        with suppress(DamagedRecord):
            self.record = self.record or read_record(store, name)
        self.workflow = workflow or self._stored_workflow()
        recorded = build_workflow(self.record["workflow"], {}) if workflow is None else None
        asked = self.workflow.tokenizer
        is_same = recorded and recorded.select(*_DECIDE_THE_MODE) == self.workflow.select(*_DECIDE_THE_MODE)
        has_begun = is_same and "tokenizer" in self.record["artifacts"] and not self.record.get("is_undecided")
        kept = self.record["inputs"].get("mode") if has_begun else None
        assumed = self.workflow.in_mode(kept or asked.modes[0]) if asked.mode == "auto" else self.workflow
        inputs = read_inputs(assumed, store.hashes, self.record.get("inputs", {}), recorded)
        inputs.is_auto, inputs.keeps_mode = asked.mode == "auto", bool(kept)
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
        if not plan.is_decided and plan.forecast and (found := plan.artifact(plan.forecast)):
            inputs = replace(plan.inputs, workflow=self.workflow.in_mode(found.report["best"]))
            self.plan = Plan(inputs, self.store, plan.generations)

    def stop_after(self, until: str | None) -> None:
        """An `until` before `init` asks for no model, so it does not give up a trained one."""
        is_earlier = until in STAGES[: STAGES.index("init")]
        keeps_trained = self._last_trained() and not self.stops_before_train
        self.stops_before_train = until == "init" or (is_earlier and not keeps_trained)

    def _last_trained(self) -> str | None:
        if not self.record:  # it may be damaged
            return self.files.links().get("train")
        step = self.record["finals"]["train"]
        return self.record["artifacts"].get(step) if step != self.record["finals"]["init"] else None

    def _last_made(self, stage: str) -> str | None:
        if not self.record:
            return self.files.links().get(stage)
        step = self.record["finals"][stage]
        return self.record["artifacts"][step] if step in self.record["made"] else None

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
                if step.name in plan.steps:  # a forecast is not made again once the mode is settled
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
                    self.files.write_workflow(self.workflow.model_dump(mode="json"))
                for lock in self.folder.glob(".active/*"):
                    self.store.locks.remove_if_dead(lock)
                self.files.take_in_copies(self.record)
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
            self.files.set_links(self._links(record))
            self._copy_logs()
            for work in self._leftovers():
                if not is_held(work.lock):
                    self.store.clear_work(work)
                    self.store.locks.remove_if_dead(work.lock)
        self.store.hashes.save()

    def _leftovers(self) -> list[WorkFolder]:
        """Work folders of finished steps, as a process killed just after publishing leaves them."""
        keys = [found.key for step in self.plan.steps.values() if (found := self.plan.artifact(step))]
        return [work for work in map(self.store.work_folder, keys) if work.folder.exists()]

    def has_leftovers(self) -> bool:
        return bool(self._leftovers()) or (self.folder / ".active").exists()

    def is_saved(self) -> bool:
        record = self._current_record()
        return record == self.record and self._has_stored_workflow() and self.files.links() == self._links(record)

    def _current_record(self) -> Json:
        plan = self.plan
        made = {name: found for name, step in plan.steps.items() if (found := plan.artifact(step))}
        artifacts = {name: key for name, key in self.record.get("artifacts", {}).items() if name in plan.steps}
        artifacts |= {name: found.key for name, found in made.items()}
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
        record |= {} if plan.is_decided else {"is_undecided": True}
        # Until a rerun has a model of its own, the same workflow's last one is what the run has made.
        is_same = record["workflow"] == self.record.get("workflow")
        if is_same and not has_model(record) and has_model(last := standing(self.record)):
            record["previous"] = {field: last[field] for field in PREVIOUS_FIELDS}
        return record

    def _write(self, record: Json) -> None:
        ownership = self.store.ownership
        ownership.write(self.folder / RECORD, json_bytes(record))
        now, before = standing(record), standing(self.record)
        if any(now[field] != before.get(field) for field in ("workflow", "artifacts", "made")):
            ownership.remove(self.folder / PAGE)
            ownership.make_room(self.folder / PAGE)
        self.record = record

    def _links(self, record: Json) -> dict[str, str]:
        """By each link's name, its key. Every step has one, so that a copy which follows them is whole."""
        found = {stage: self.plan.result(stage) for stage in STAGES} | {"model": self.model()}
        links = {name: artifact.key for name, artifact in found.items() if artifact}
        others = {record["artifacts"][step] for step in record["made"]} - set(links.values())
        others |= {self.source} if self.source and self.store.folder(self.source).is_dir() else set()
        return links | {f"steps/{key}": key for key in others}

    def _keep_earlier_model(self) -> None:
        """A finished model that the name is about to lose is kept under earlier/, even if the user has edited it."""
        last = self._last_trained() or self._last_made("train")
        current = found.key if (found := self.plan.result("train")) else ""
        kept = self.files.earlier_models()
        if current in kept:  # it was only waiting for a damaged parent, or the name has gone back to it
            self.files.remove_earlier_model(kept[current])
        if last and last != current and last not in kept and self.store.folder(last).is_dir():
            workflow = self.record.get("workflow") or self.workflow.model_dump(mode="json")
            self.files.add_earlier_model(last, self._last_made("eval"), workflow)

    def _copy_logs(self) -> None:
        for stage in STAGES:
            keys = filter(None, map(self.plan.key, self.plan.steps_of(stage)))
            logs = [folder / key / LOG for key in keys for folder in (self.store.artifacts, self.store.work)]
            self.files.join_logs(logs, stage)
