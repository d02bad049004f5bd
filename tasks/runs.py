"""outputs/runs/NAME: a run's workflow, its record, its logs and its links into the store."""

import os
import re
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.atomic import replacing
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.early_records import completed
from tokengraft.tasks.inputs import read_inputs
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.request import resolved
from tokengraft.tasks.source_copy import copy_source
from tokengraft.tasks.step import STAGES
from tokengraft.tasks.store import FORMAT, LOG, Artifact, Store, Workshop, check_format

WORKFLOW = "workflow.yaml"
RECORD = "run.json"
PAGE = "report.html"
_LONGEST_NAME_BYTES = 200


class DamagedRecord(InputError):
    """`run` writes such a record anew, and every other command refuses it."""


class _RecordedInputs(BaseModel):
    precision: str
    scoring_precision: str
    pins: dict[str, Pin]
    fingerprints: dict[str, str]


class _Layout(BaseModel):
    """Of run.json. 0.1.0 wrote only the fields that have no default."""

    workflow: Workflow
    inputs: _RecordedInputs
    generations: dict[str, str]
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


def run_folder(store: Store, name: str) -> Path:
    if (
        not re.fullmatch(r"[^\x00-\x1f\x7f/\\.][^\x00-\x1f\x7f/\\]*", name)
        or len(os.fsencode(name)) > _LONGEST_NAME_BYTES
    ):
        raise InputError(f"{name!r} cannot name a run; use a short name with no slash and no dot in front.")
    return store.runs / name


def run_names(store: Store) -> list[str]:
    return sorted(path.parent.name for path in store.runs.glob(f"*/{RECORD}"))


def command(store: Store, verb: str, subject: str, *flags: str) -> str:
    """In backticks, as it can be typed in the working folder."""
    outputs = () if store.outputs == Path("outputs").absolute() else ("--outputs", str(store.outputs))
    words = (*flags, *outputs, "--", subject) if subject.startswith("-") else (subject, *flags, *outputs)
    return f"`tokengraft {verb} {shlex.join(words)}`"


def read_record(store: Store, name: str) -> Json:
    """With today's fields and workflow keys, whichever release wrote it. Empty if there is none."""
    folder = run_folder(store, name)
    if not (folder / RECORD).exists():
        return {}
    try:
        record = read_json(folder / RECORD)
    except InputError:
        raise _damaged_record(store, name, "is not valid JSON") from None
    check_format(record if isinstance(record, dict) else {}, folder / RECORD)
    try:
        checked = _Layout.model_validate(record)
    except ValidationError:
        raise _damaged_record(store, name, "was edited") from None
    if checked.workflow.model not in checked.inputs.pins or not set(checked.made) <= set(checked.artifacts):
        raise _damaged_record(store, name, "was edited")
    if not {"made", "finals", "stops_before_train", "source"} <= set(record):
        record = completed(store, folder, record)
    return record | {"workflow": checked.workflow.model_dump(mode="json")}


def existing_record(store: Store, name: str) -> Json:
    if record := read_record(store, name):
        return record
    if (run_folder(store, name) / WORKFLOW).exists():
        raise _damaged_record(store, name, "was deleted")
    known = ", ".join(run_names(store)[:20])
    mend = f"choose from {known}" if known else "start one with `tokengraft run`, or set --outputs"
    raise InputError(f"There is no run named {name!r} in {store.outputs}; {mend}.")


def _damaged_record(store: Store, name: str, problem: str) -> DamagedRecord:
    folder = run_folder(store, name)
    mend = command(store, "run", str(folder / WORKFLOW), f"--name={name}")
    return DamagedRecord(
        f"The run {name} is damaged: {folder / RECORD} {problem}; restore it, or write it again with {mend}."
    )


def is_active(store: Store, folder: Path) -> bool:
    return any([store.locks.is_held(lock) for lock in folder.glob(".active/*")])  # noqa: C419 (each probe tidies)


class Run:
    def __init__(self, store: Store, name: str, workflow: Workflow | None = None) -> None:
        """With no workflow, the stored run. Nothing is written until `activate`."""
        self.store, self.name, self.folder = store, name, run_folder(store, name)
        self.record = existing_record(store, name) if workflow is None else {}
        with suppress(DamagedRecord):
            self.record = self.record or read_record(store, name)
        self.workflow = workflow or self._stored_workflow()
        recorded = build_workflow(self.record["workflow"], {}) if workflow is None else None
        inputs = read_inputs(self.workflow, store.hashes, self.record.get("inputs", {}), recorded)
        self.plan = Plan(inputs, store, dict(self.record.get("generations", {})))
        self.forced: set[str] = set()
        self.failures: dict[str, Json] = {}
        """By step, from this process: a full disk may have no room for word of them."""
        self.reasons: dict[str, str] = {}
        """By stage: why this command found it stale."""
        self.stops_before_train: bool = self.record.get("stops_before_train", False)
        self.source: str | None = self.record.get("source")

    def aim_at(self, until: str | None) -> None:
        """An `until` before `init` asks for no model, so it does not give up a trained one."""
        is_earlier = until in STAGES[: STAGES.index("init")]
        self.stops_before_train = until == "init" or (is_earlier and (self.stops_before_train or not self._had_trained))

    @property
    def _had_trained(self) -> bool:
        return self._last_trained() is not None

    def _last_trained(self) -> Path | None:
        if not self.record:  # it may be damaged
            return _target(self.folder / "train")
        step = self.record["finals"]["train"]
        key = self.record["artifacts"].get(step) if step != self.record["finals"]["init"] else None
        return self.store.artifacts / key if key else None

    def model(self) -> Artifact | None:
        """What `model` links to. Unless asked to, it never goes back from a trained model to an initialized one."""
        trained, initialized = (self.plan.artifact(self.plan.finals[stage]) for stage in ("train", "init"))
        return trained or (initialized if self.stops_before_train or not self._had_trained else None)

    def keep_source(self) -> None:
        if self.plan.artifact(self.plan.finals["tokenizer"]):
            inputs = self.plan.inputs
            with suppress(OSError):  # readers then look for the source itself
                key = copy_source(self.store, inputs.pin("model"), inputs.fingerprints["model.tokenizer"])
                self.source = key or self.source

    def would_lose_nothing(self) -> bool:
        """By a `save`. It would if an input, a setting or a release has made a step stale."""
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
        """Users may edit the file, so the record cannot say."""
        try:
            return (self.folder / WORKFLOW).exists() and self._stored_workflow() == self.workflow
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
            with replacing(self.folder / WORKFLOW) as draft:
                draft.write_text(_as_yaml(self.workflow.model_dump(mode="json")), "utf-8")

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
        made = {name: found for name, step in plan.steps.items() if (found := plan.artifact(step))}
        artifacts = {name: key for name, key in self.record.get("artifacts", {}).items() if name in plan.steps}
        artifacts |= {name: found.folder.name for name, found in made.items()}
        recipes = set(map(plan.recipe, plan.steps.values()))
        return {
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

    def _write(self, record: Json) -> None:
        write_json(self.folder / RECORD, record)
        if any(record[field] != self.record.get(field) for field in ("workflow", "artifacts", "made")):
            (self.folder / PAGE).unlink(missing_ok=True)
        self.record = record

    def _links(self) -> dict[str, Path | None]:
        found = {stage: self.plan.artifact(step) for stage, step in self.plan.finals.items()}
        found["model"] = self.model()
        return {name: artifact.folder if artifact else None for name, artifact in found.items()}

    def _link_stages(self) -> None:
        for name, target in self._links().items():
            _link(self.folder / name, target)

    def _keep_earlier_model(self) -> None:
        """A trained model that this name is about to leave moves to earlier/N, where `gc` leaves it alone."""
        trained, current = self._last_trained(), self._links()["train"]
        kept = {_target(link): link.parent for link in self.folder.glob("earlier/*/model")}
        if current and current in kept:  # it was only waiting for a damaged parent, or the name has gone back to it
            shutil.rmtree(kept[current])
        if not trained or trained == current or trained in kept or not self.store.find(trained.name):
            return
        place = next(path for n in count(1) if not (path := self.folder / "earlier" / str(n)).exists())
        place.mkdir(parents=True)
        workflow = self.record.get("workflow") or self.workflow.model_dump(mode="json")
        (place / WORKFLOW).write_text(_as_yaml(workflow), "utf-8")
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
    with replacing(link) as draft:
        draft.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)
