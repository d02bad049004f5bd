"""A run or a sweep as it stands now: its workflow and its plan, and keeping its folder in step with the store."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tokengraft.pipeline.config.workflow import STAGES, Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import check_format, json_bytes, read_json
from tokengraft.tasks.plan.choices import with_new_choices, with_stored_choices
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.plan.request import RunRequest, resolved
from tokengraft.tasks.runs.source_copy import copy_source
from tokengraft.tasks.steps.inputs import read_inputs
from tokengraft.tasks.store.artifacts import FORMAT, LOG, PAGE, RECORD, SWEEP, WORKFLOW, Artifact, Failure, Store
from tokengraft.tasks.store.ownership import is_held
from tokengraft.tasks.store.run_folder import RunFolder
from tokengraft.tasks.store.run_record import DamagedRecord, RunRecord, existing_record, read_record

_DECIDE_THE_MODE = ("model", "corpus", "tokenizer")


class Run:
    def __init__(self, store: Store, name: str, workflow: Workflow | None = None) -> None:
        """With no workflow, the stored run. Nothing is written until `activate`."""
        self.store, self.name, self.folder = store, name, store.run_folder(name)
        self.files = RunFolder(store, name)
        self.record = _record_or_blank(store, name, workflow) if workflow else existing_record(store, name)
        self.workflow = workflow or self._stored_workflow()
        is_auto, kept = self.workflow.tokenizer.mode == "auto", None if workflow else self._mode_begun_in()
        assumed = self.workflow.in_mode(kept or self.workflow.tokenizer.modes[0]) if is_auto else self.workflow
        inputs = read_inputs(assumed, store.hashes, self.record.inputs, None if workflow else self.record.workflow)
        inputs.is_auto, inputs.keeps_mode = is_auto, bool(kept)
        self.plan = Plan(inputs, store, dict(self.record.generations))
        self.follow_forecast()
        self.plan = with_new_choices(with_stored_choices(self.plan, self.record, self.workflow), may_measure=False)
        self.stops_before_train, self.source = self.record.stops_before_train, self.record.source
        self.forced: set[str] = set()
        self.failures: dict[str, Failure] = {}
        """By step. They are kept in memory too, since a full disk has no room for failure.json."""
        self.reasons: dict[str, str] = {}
        """By stage: why this command found it stale."""

    def follow_forecast(self) -> None:
        plan = self.plan
        if not plan.is_decided and plan.forecast and (found := plan.artifact(plan.forecast)):
            self.plan = plan.given(replace(plan.inputs, workflow=plan.inputs.workflow.in_mode(found.report["best"])))

    def choose(self) -> bool:
        """Make and store the choices that what is built now allows. Returns whether there were any."""
        before = self.plan
        if before.is_budget_due and self.workflow.train.minutes:
            # Another process of this run may have timed its device first.
            before = with_stored_choices(before, _record_or_blank(self.store, self.name, self.workflow), self.workflow)
        if (plan := with_new_choices(before, may_measure=True)) is self.plan:
            return False
        self.plan = plan
        self.save()
        return True

    def force(self, stages: Sequence[str], mark: str) -> None:
        """Give these stages' steps keys of their own, so that what other runs link to stays as it is."""
        self.forced = set(stages)
        for name in [step.name for stage in STAGES if stage in stages for step in self.plan.steps_of(stage)]:
            if step := self.plan.steps.get(name):  # a forecast is not made again once the mode is settled
                # A fresh plan each time, since a step's recipe holds its parents' marks.
                generations = self.plan.generations | {self.plan.recipe(step): f".{mark}"}
                self.plan = Plan(self.plan.inputs, self.store, generations)

    def stop_after(self, until: str | None) -> None:
        """An `until` before `init` asks for no model, so it does not give up a trained one."""
        is_earlier = until in STAGES[: STAGES.index("init")]
        keeps_trained = self._last_trained() and not self.stops_before_train
        self.stops_before_train = until == "init" or (is_earlier and not keeps_trained)

    def model(self) -> Artifact | None:
        """What `model` links to. Unless asked to, it never goes back from a trained model to an initialized one."""
        accepts_init = self.stops_before_train or not self._last_trained()
        return self.plan.result("train") or (self.plan.result("init") if accepts_init else None)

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
                    self.files.write_workflow(self.workflow)
                for lock in self.folder.glob(".active/*"):
                    self.store.locks.remove_if_dead(lock)
                self.files.take_in_copies(self.record.keys)
                self.plan.forget()  # until now, gc was free to take what the plan had found
                self.save()
            try:
                yield
            finally:
                try:
                    self._keep_source()
                finally:
                    self.save()

    def save(self) -> None:
        """Bring the folder up to date with the store. It writes nothing if nothing has changed."""
        with self.store.locks.guard:
            record = self._current_record()
            self._keep_earlier_model()
            if record != self.record:
                self._write(record)
            self.files.set_links(self._links())
            for stage in STAGES:
                keys = filter(None, map(self.plan.key, self.plan.steps_of(stage)))
                logs = [folder / key / LOG for key in keys for folder in (self.store.artifacts, self.store.work)]
                self.files.join_logs(logs, stage)
            for work in map(self.store.work_folder, self._leftovers()):
                if not is_held(work.lock):
                    self.store.clear_work(work)
                    self.store.locks.remove_if_dead(work.lock)
        self.store.hashes.save()

    def is_saved(self) -> bool:
        is_recorded = self._current_record() == self.record
        return is_recorded and self._has_stored_workflow() and self.files.links() == self._links()

    def has_leftovers(self) -> bool:
        return bool(self._leftovers()) or (self.folder / ".active").exists()

    def _leftovers(self) -> list[str]:
        """Finished steps that still have a work folder, as a process killed just after publishing leaves them."""
        return [found.key for found in self.plan.built().values() if (self.store.work / found.key).exists()]

    def _mode_begun_in(self) -> str | None:
        """What `auto` chose, if the stored run has made a tokenizer for these settings."""
        record = self.record
        is_same = all(getattr(record.workflow, key) == getattr(self.workflow, key) for key in _DECIDE_THE_MODE)
        return record.inputs.mode if is_same and "tokenizer" in record.artifacts and not record.is_undecided else None

    def _last_made(self, stage: str) -> str | None:
        """Where the record is damaged, the links still tell."""
        return self.record.key_of(stage) if self.record.finals else self.files.links().get(stage)

    def _last_trained(self) -> str | None:
        """Even if it is stale."""
        if not (finals := self.record.finals):
            return self._last_made("train")
        return self.record.artifacts.get(finals["train"]) if finals["train"] != finals["init"] else None

    def _stored_workflow(self) -> Workflow:
        path = self.folder / WORKFLOW
        stored = build_workflow(read_workflow_file(path), {}) if path.exists() else self.record.workflow
        workflow = resolved(stored, self.folder, set())
        origin = Path(workflow.train.origin or "")
        # train.from may name a model in this store, which has moved along with it.
        if origin.parent.name == self.store.artifacts.name and not origin.exists():
            moved = (self.store.artifacts / origin.name).resolve()
            if moved.exists() or self.record.workflow.train.origin == str(moved):
                return workflow.model_copy(update={"train": workflow.train.model_copy(update={"origin": str(moved)})})
        return workflow

    def _has_stored_workflow(self) -> bool:
        """Whether workflow.yaml holds this workflow. Users may edit that file, so run.json cannot say."""
        try:
            return (self.folder / WORKFLOW).exists() and self._stored_workflow() == self.workflow
        except (InputError, OSError):
            return False

    def _keep_source(self) -> None:
        if self.plan.result("tokenizer"):
            inputs = self.plan.inputs
            with suppress(OSError):  # readers then look for the source itself
                key = copy_source(self.store, inputs.pin("model"), inputs.fingerprints["model.tokenizer"])
                self.source = key or self.source

    def _current_record(self) -> RunRecord:
        plan, made = self.plan, {name: found.key for name, found in self.plan.built().items()}
        recipes = set(map(plan.recipe, plan.steps.values()))
        record = RunRecord(
            workflow=self.workflow,
            inputs=plan.inputs.record(),
            generations={recipe: mark for recipe, mark in plan.generations.items() if recipe in recipes},
            artifacts={name: key for name, key in self.record.artifacts.items() if name in plan.steps} | made,
            made={name: plan.steps[name].stage for name in made},
            finals={stage: step.name for stage, step in plan.finals.items()},
            stops_before_train=self.stops_before_train and plan.finals["train"].name not in made,
            source=self.source,
            is_undecided=not plan.is_decided,
        )
        # Until a rerun has a model of its own, the same workflow's last one is what the run has made.
        if self.workflow == self.record.workflow and not record.has_model and self.record.standing.has_model:
            record.previous = self.record.standing
        return record

    def _write(self, record: RunRecord) -> None:
        self.store.ownership.write(self.folder / RECORD, record.as_bytes())
        now, before = ((one.workflow, one.standing.artifacts, one.standing.made) for one in (record, self.record))
        if now != before:  # the page tells of what is no more
            self.store.ownership.remove(self.folder / PAGE)
            self.store.ownership.make_room(self.folder / PAGE)
        self.record = record

    def _links(self) -> dict[str, str]:
        """By each link's name, its key. Every step has one, so that a copy which follows them is whole."""
        named = {stage: self.plan.result(stage) for stage in STAGES} | {"model": self.model()}
        links = {name: found.key for name, found in named.items() if found}
        others = {found.key for found in self.plan.built().values()} - set(links.values())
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
            self.files.add_earlier_model(last, self._last_made("eval"), self.record.workflow)


def check_name_is_free(store: Store, request: RunRequest) -> None:
    """A run may replace a run, and a sweep a sweep, but neither may replace the other, nor a user's folder."""
    for name in {request.name, *request.cells}:
        RunFolder(store, name).check_is_ours()
    taken = [name for name in request.cells if (store.run_folder(name) / SWEEP).exists()]
    if request.name not in request.cells and (store.run_folder(request.name) / RECORD).exists():
        taken.append(request.name)
    if taken:
        raise InputError(f"A run and a sweep cannot share the name {taken[0]}; set --name to another.")


def save_sweep(store: Store, request: RunRequest) -> None:
    """The cells of a matrix, each of which is a run of its own."""
    path = store.run_folder(request.name) / SWEEP
    content = {"format": FORMAT, "cells": {name: cell.model_dump(mode="json") for name, cell in request.cells.items()}}
    if content != read_json(path):
        store.ownership.write(path, json_bytes(content))


def stored_cells(store: Store, name: str) -> dict[str, Workflow | None]:
    """The runs that `name` stands for. None stands for a run's stored workflow, where that is the one to use."""
    path = store.run_folder(name) / SWEEP
    if not isinstance(content := read_json(path), dict) or "format" not in content:
        return {name: None}
    check_format(content, FORMAT, path)
    cells = {cell: build_workflow(given, {}) for cell, given in content["cells"].items()}
    return {
        cell: None if (record := read_record(store, cell)) and record.workflow == workflow else workflow
        for cell, workflow in cells.items()
    }


def _record_or_blank(store: Store, name: str, workflow: Workflow) -> RunRecord:
    with suppress(DamagedRecord):
        if record := read_record(store, name):
            return record
    return RunRecord.blank(workflow)
