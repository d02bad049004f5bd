"""outputs/runs/NAME: a run's workflow, its record, its logs and its links into the store."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import yaml

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json, read_json, write_json
from tokengraft.pipeline.workflow_file import build_workflow, read_workflow_file
from tokengraft.tasks.inputs import read_inputs
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.request import resolved
from tokengraft.tasks.step import STAGES
from tokengraft.tasks.store import FORMAT, LOG, Store, Workshop, check_format

WORKFLOW = "workflow.yaml"
RECORD = "run.json"
PAGE = "report.html"
_LONGEST_NAME_BYTES = 200


def run_folder(store: Store, name: str) -> Path:
    if (
        not re.fullmatch(r"[^\x00-\x1f\x7f/\\.][^\x00-\x1f\x7f/\\]*", name)
        or len(os.fsencode(name)) > _LONGEST_NAME_BYTES
    ):
        raise InputError(f"{name!r} cannot name a run; use a short name with no slash and no dot in front.")
    return store.runs / name


def run_names(store: Store) -> list[str]:
    return sorted(path.parent.name for path in store.runs.glob(f"*/{RECORD}"))


def read_record(folder: Path) -> Json:
    record = read_json(folder / RECORD)
    check_format(record, folder / RECORD)
    return record


def is_active(store: Store, folder: Path) -> bool:
    return any([store.locks.is_held(lock) for lock in folder.glob(".active/*")])  # noqa: C419 (each probe tidies)


class Run:
    def __init__(self, store: Store, name: str, workflow: Workflow | None = None) -> None:
        """With no workflow, the stored run. Nothing is written until `activate`."""
        self.store, self.name, self.folder = store, name, run_folder(store, name)
        self.record = read_record(self.folder)
        if workflow is None and not (self.record and (self.folder / WORKFLOW).exists()):
            known = ", ".join(run_names(store)[:20])
            mend = f"choose from {known}" if known else "start one with `tokengraft run`, or set --outputs"
            raise InputError(f"There is no run named {name!r} in {store.outputs}; {mend}.")
        self.workflow = workflow or self._stored_workflow()
        recorded = build_workflow(self.record["workflow"], {}) if workflow is None else None
        inputs = read_inputs(self.workflow, store.hashes, self.record.get("inputs", {}), recorded)
        self.plan = Plan(inputs, store, dict(self.record.get("generations", {})))
        self.forced: set[str] = set()
        self.failures: dict[str, Json] = {}
        """By step, from this process: a full disk may have no room for word of them."""
        self.reasons: dict[str, str] = {}
        """By stage: why this command found it stale."""

    def as_made(self) -> "Run":
        """For reading: with what an earlier release made for it, though this one would make that anew."""
        self.plan.accept(self.record.get("artifacts", {}))
        return self

    def _stored_workflow(self) -> Workflow:
        workflow = resolved(build_workflow(read_workflow_file(self.folder / WORKFLOW), {}), self.folder, set())
        origin = Path(workflow.train.origin or "")
        # train.from may name a model in this store, which has moved along with it.
        if origin.parent.name == self.store.artifacts.name and not origin.exists():
            moved = (self.store.artifacts / origin.name).resolve()
            if moved.exists() or self.record.get("workflow", {}).get("train", {}).get("from") == str(moved):
                return workflow.model_copy(update={"train": workflow.train.model_copy(update={"origin": str(moved)})})
        return workflow

    def _has_stored_workflow(self) -> bool:
        """Users may edit the file, so the record cannot say."""
        try:
            return self._stored_workflow() == self.workflow
        except (InputError, OSError):
            return False

    def force(self, stages: list[str], mark: str) -> None:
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
                self._refuse_if_busy_otherwise()
                self.plan.forget()  # until now, gc was free to take what the plan had found
                self._store_workflow()
                self.save()
            try:
                yield
            finally:
                self.save()

    def _refuse_if_busy_otherwise(self) -> None:
        held = sum(self.store.locks.is_held(lock) for lock in self.folder.glob(".active/*"))
        if held > 1 and (self.folder / WORKFLOW).exists() and not self._has_stored_workflow():
            raise InputError(f"The run {self.name} is running with other settings; wait for it, or set --name.")

    def _store_workflow(self) -> None:
        if not self._has_stored_workflow():
            draft = self.folder / f".{WORKFLOW}"
            draft.write_text(_as_yaml(self.workflow.model_dump(mode="json")), "utf-8")
            draft.replace(self.folder / WORKFLOW)

    def save(self) -> None:
        """Bring the folder up to date with the store. It writes nothing if nothing has changed."""
        with self.store.locks.guard:
            record = self._current_record()
            self._keep_earlier_model()
            if record != self.record:
                self._write(record)
            self._link_stages()
            self._copy_logs()
            for workshop in self._leftovers():
                if not self.store.locks.is_held(workshop.lock):
                    shutil.rmtree(workshop.folder, ignore_errors=True)
        self.store.hashes.save()

    def _leftovers(self) -> list[Workshop]:
        """Work folders of finished steps, as a process killed just after publishing leaves them."""
        keys = [found.folder.name for step in self.plan.steps.values() if (found := self.plan.artifact(step))]
        return [workshop for workshop in map(self.store.workshop, keys) if workshop.folder.exists()]

    def has_leftovers(self) -> bool:
        return bool(self._leftovers()) or (self.folder / ".active").exists()

    def is_saved(self) -> bool:
        return (
            self._current_record() == self.record
            and self._has_stored_workflow()
            and all(_target(self.folder / name) == target for name, target in self._links().items())
        )

    def _current_record(self) -> Json:
        plan = self.plan
        # Steps that are stale keep their last artifact here, so that `status` can say what changed.
        artifacts = {name: key for name, key in self.record.get("artifacts", {}).items() if name in plan.steps}
        artifacts |= {name: found.folder.name for name, step in plan.steps.items() if (found := plan.artifact(step))}
        recipes = set(map(plan.recipe, plan.steps.values()))
        return {
            "format": FORMAT,
            "workflow": self.workflow.model_dump(mode="json"),
            "inputs": plan.inputs.record(),
            "generations": {recipe: mark for recipe, mark in plan.generations.items() if recipe in recipes},
            "artifacts": artifacts,
        }

    def _write(self, record: Json) -> None:
        write_json(self.folder / RECORD, record)
        (self.folder / PAGE).unlink(missing_ok=True)
        self.record = record

    def _links(self) -> dict[str, Path | None]:
        found = {stage: self.plan.artifact(step) for stage, step in self.plan.finals.items()}
        found["model"] = found["train"] or found["init"]
        return {name: artifact.folder if artifact else None for name, artifact in found.items()}

    def _link_stages(self) -> None:
        for name, target in self._links().items():
            _link(self.folder / name, target)

    def _keep_earlier_model(self) -> None:
        """A trained model that this name is about to leave moves to earlier/N, where `gc` leaves it alone."""
        recorded, current = self.record.get("artifacts", {}), self._links()["train"]
        kept = {_target(link): link.parent for link in self.folder.glob("earlier/*/model")}
        if current and current in kept:  # it was only waiting for a damaged parent, or the name has gone back to it
            shutil.rmtree(kept[current])
        trained = self.store.artifacts / recorded.get("train", "")
        if "train" not in recorded or trained == current or trained in kept or not self.store.find(trained.name):
            return
        place = next(path for n in count(1) if not (path := self.folder / "earlier" / str(n)).exists())
        place.mkdir(parents=True)
        (place / WORKFLOW).write_text(_as_yaml(self.record["workflow"]), "utf-8")
        _link(place / "model", trained)
        _link(place / "eval", _target(self.folder / "eval"))

    def _copy_logs(self) -> None:
        for stage in STAGES:
            keys = filter(None, map(self.plan.key, self.plan.steps_of(stage)))
            logs = [folder / key / LOG for key in keys for folder in (self.store.artifacts, self.store.work)]
            text = b"".join(_read_if_there(path) for path in logs)
            if text and text != _read_if_there(self.log(stage)):
                self.log(stage).parent.mkdir(exist_ok=True)
                self.log(stage).write_bytes(text)

    def log(self, stage: str) -> Path:
        return self.folder / "logs" / f"{stage}.log"


def _as_yaml(workflow: Json) -> str:
    return yaml.safe_dump(workflow, sort_keys=False, allow_unicode=True)


def _read_if_there(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _target(link: Path) -> Path | None:
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else None


def _link(link: Path, target: Path | None) -> None:
    if link.is_dir() and not link.is_symlink():  # a copy of outputs/ that followed its links
        shutil.rmtree(link)
    if _target(link) == target:
        return
    if target is None:
        link.unlink(missing_ok=True)
        return
    draft = link.with_name(f".{link.name}.{uuid.uuid4().hex}")
    draft.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)
    draft.replace(link)
