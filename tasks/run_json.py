"""Reading a run's run.json, whichever release wrote it, and refusing one that is damaged."""

from pydantic import BaseModel, ValidationError

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.tasks.first_release import upgraded
from tokengraft.tasks.run_folder import RunFolder
from tokengraft.tasks.store import RECORD, WORKFLOW, Store, check_format

PREVIOUS_FIELDS = ("inputs", "artifacts", "made", "finals", "stops_before_train", "source")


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
    previous: Json = {}
    """The `PREVIOUS_FIELDS` of when the run last had a model, while a rerun has yet to make one."""


def standing(record: Json) -> Json:
    """What readers are shown."""
    return record | record.get("previous", {})


def has_model(record: Json) -> bool:
    return record["finals"]["init" if record["stops_before_train"] else "train"] in record["made"]


def read_record(store: Store, name: str) -> Json:
    """With today's fields and workflow keys, whichever release wrote it. Empty if there is none."""
    folder = store.run_folder(name)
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
    is_whole = set(checked.made) <= set(checked.artifacts) and set(checked.previous) in (set(), set(PREVIOUS_FIELDS))
    if checked.workflow.model not in checked.inputs.pins or not is_whole:
        raise _damaged_record(store, name, "was edited")
    is_copy = RunFolder(store, name).show_copies(record)
    if not {"made", "finals", "stops_before_train", "source"} <= set(record):
        record = upgraded(store, folder, record)
    if is_copy and not (folder / "steps").is_dir():  # 0.1.0 linked only each stage's last step
        made, finals = record["made"].items(), record["finals"].values()
        record["made"] = {
            step: own for step, own in made if step in finals or store.manifest(record["artifacts"][step])
        }
    return record | {"workflow": checked.workflow.model_dump(mode="json")}


def existing_record(store: Store, name: str) -> Json:
    if record := read_record(store, name):
        return record
    if (store.run_folder(name) / WORKFLOW).exists():
        raise _damaged_record(store, name, "was deleted")
    known = ", ".join(store.names()[:20])
    mend = f"choose from {known}" if known else "start one with `tokengraft run`, or set --outputs"
    raise InputError(f"There is no run named {name!r} in {store.outputs}; {mend}.")


def _damaged_record(store: Store, name: str, problem: str) -> DamagedRecord:
    folder = store.run_folder(name)
    mend = store.command("run", str(folder / WORKFLOW), f"--name={name}")
    return DamagedRecord(
        f"The run {name} is damaged: {folder / RECORD} {problem}; restore it, or write it again with {mend}."
    )
