"""What `gc` may remove: artifacts and work folders that no run needs."""

import re
import shutil
import uuid
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.run_json import read_record, standing
from tokengraft.tasks.runs import Run
from tokengraft.tasks.store import Store

# --outputs may name a folder that has a `work` or `store` of its own.
_OURS = re.compile(r"[a-z_]+-[0-9a-f]{16}(\.[0-9a-f]{8})?|removed-[0-9a-f]{32}")
# No run names these, but an unfinished hypernetwork goes on from them.
_BEFORE_A_HYPERNETWORK = ("corpus", "retain", "start", "generated", "sampled", "tokens", "sentences")


def survey(store: Store) -> tuple[dict[Path, int], int]:
    """The unneeded folders with their sizes, and the size of the rest, in bytes."""
    sizes = {folder: _size(folder) for folder in _folders(store)}
    unneeded = {folder: sizes.pop(folder) for folder in _unneeded(store) if folder in sizes}
    return unneeded, sum(sizes.values())


def remove(store: Store, folders: list[Path]) -> list[Path]:
    """Those of the folders that are still unneeded. No run can start or take a lock while they are set aside."""
    bin_folder = store.work / f"removed-{uuid.uuid4().hex}"
    with store.locks.guard:
        removed = [folder for folder in _unneeded(store) if folder in folders]
        bin_folder.mkdir(parents=True)
        for i, folder in enumerate(removed):
            folder.rename(bin_folder / str(i))
    shutil.rmtree(bin_folder, ignore_errors=True)
    return removed


def _folders(store: Store) -> list[Path]:
    return sorted(
        path
        for parent in (store.artifacts, store.work)
        for path in parent.glob("*")
        if path.is_dir() and _OURS.fullmatch(path.name)
    )


def _unneeded(store: Store) -> list[Path]:
    folders, keys, kinds = _folders(store), set(), set()
    for pattern in ("*/*", "*/earlier/*/*"):
        keys |= {link.readlink().name for link in store.runs.glob(pattern) if link.is_symlink()}
    for name in store.names():
        record = read_record(store, name)
        keys |= {key for one in (record, standing(record)) for key in (*one["artifacts"].values(), one["source"])}
        try:
            run = Run(store, name)
        except InputError as error:
            raise InputError(f"gc cannot tell what the run {name} needs: {error}") from error
        plan = run.plan
        keys |= {key for step in plan.steps.values() if (key := plan.key(step))}
        # A model that a run starts from may itself be in the store.
        keys |= {Path(pin.reference).resolve().name for pin in plan.inputs.pins.values() if not pin.revision}
        # Some keys are not known yet. Checkpoints of those kinds may be this run's, and a running one may find
        # any artifact of those kinds to be the one it needs.
        places = (store.work, store.artifacts) if store.processes_running(run.name) else (store.work,)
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
        and not store.locks.is_held(store.work_folder(folder.name).lock)
    ]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
