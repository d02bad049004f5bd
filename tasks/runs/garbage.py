"""What `gc` may remove: artifacts and work folders that no run needs, and that hold nothing of the user's."""

import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from tokengraft.pipeline.config.hypernetwork import WEIGHTS
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.store.artifacts import KEY, WORKFLOW, Store, WorkFolder, read_manifest
from tokengraft.tasks.store.ownership import files_in, is_held
from tokengraft.tasks.store.run_folder import RunFolder, keys_of_earlier
from tokengraft.tasks.store.run_record import existing_record

_BIN = re.compile(r"removed-[0-9a-f]{32}")
# No run names these, but an unfinished hypernetwork goes on from them.
_BEFORE_A_HYPERNETWORK = ("corpus", "retain", "start", "generated", "sampled", "tokens", "sentences")


@dataclass(frozen=True)
class Survey:
    removable: dict[Path, int]
    """With their sizes in bytes."""
    spared: dict[Path, str]
    """No run needs these either, but each stays for this reason."""
    kept_bytes: int


def survey(store: Store) -> Survey:
    sizes = {folder: _size(folder) for folder in _folders(store)}
    reasons = {folder: _reason_to_spare(store, folder) for folder in _unneeded(store) if folder in sizes}
    removable = {folder: sizes.pop(folder) for folder, reason in reasons.items() if not reason}
    return Survey(removable, {folder: reason for folder, reason in reasons.items() if reason}, sum(sizes.values()))


def remove(store: Store, folders: list[Path]) -> list[Path]:
    """Those of the folders that may still go. No run can start or take a lock while they are set aside."""
    bin_folder = store.work / f"removed-{uuid.uuid4().hex}"
    with store.locks.guard:
        removed = [one for one in _unneeded(store) if one in folders and not _reason_to_spare(store, one)]
        bin_folder.mkdir(parents=True)
        for i, folder in enumerate(removed):
            folder.rename(bin_folder / str(i))
    shutil.rmtree(bin_folder, ignore_errors=True)
    return removed


def _folders(store: Store) -> list[Path]:
    """--outputs may name a folder that has a `work` or `store` of its own."""
    return sorted(
        path
        for parent in (store.artifacts, store.work)
        for path in parent.glob("*")
        if path.is_dir() and (KEY.fullmatch(path.name) or (parent == store.work and _BIN.fullmatch(path.name)))
    )


def _reason_to_spare(store: Store, folder: Path) -> str | None:
    if _BIN.fullmatch(folder.name):
        return None
    is_work = folder.parent == store.work and not folder.is_symlink()
    if strangers := WorkFolder(folder).strangers(store.ownership) if is_work else store.strangers(folder):
        return f"{strangers[0]} was added or changed"
    network = read_manifest(folder).get("files", {}).get(WEIGHTS)
    if network and not store.ownership.knows(network["sha256"]):
        return "it may be the only copy of a hypernetwork"
    return None


def _named_in_runs(store: Store) -> set[str]:
    """By links and by earlier models, also in a run that has been moved to a subfolder."""
    paths = [store.runs / name for name in files_in(store.runs)]
    keys = {path.readlink().name for path in paths if path.is_symlink()}
    return keys | {key for path in paths if path.match(f"earlier/*/{WORKFLOW}") for key in keys_of_earlier(path.parent)}


def _unneeded(store: Store) -> list[Path]:
    folders, keys, kinds = _folders(store), _named_in_runs(store), set()
    for name in store.names():
        named = existing_record(store, name).keys
        keys |= {*named, *RunFolder(store, name).copies(named).values()}
        try:
            plan = Run(store, name).plan
        except InputError as error:
            raise InputError(f"gc cannot tell what the run {name} needs: {error}") from error
        keys |= {key for step in plan.steps.values() if (key := plan.key(step))}
        # A model that a run starts from may itself be in the store.
        keys |= {Path(pin.reference).resolve().name for pin in plan.inputs.pins.values() if not pin.revision}
        # Some keys are not known yet. Checkpoints of those kinds may be this run's, and a running one may find
        # any artifact of those kinds to be the one it needs.
        places = (store.work, store.artifacts) if store.processes_running(name) else (store.work,)
        kinds |= {(place, step.kind) for place in places for step in plan.steps.values() if not plan.key(step)}
    if any(folder.parent == store.work and folder.name.startswith("hypernetwork-") for folder in folders):
        kinds |= {(store.work, "hypernetwork"), *((store.artifacts, kind) for kind in _BEFORE_A_HYPERNETWORK)}
    for folder in folders:
        store.manifest(folder.name)  # refuses a newer format
    return [
        folder
        for folder in folders
        if folder.name not in keys
        and (folder.parent, folder.name.partition("-")[0]) not in kinds
        and not is_held(store.work_folder(folder.name).lock)
    ]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
