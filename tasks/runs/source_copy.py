"""The source as reports and exports know it: by a name, and by a copy of its tokenizer and licence that outlives it."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.hub.repository import Pin, card_paths, folder_at_hand, tokenizer_paths, weight_paths
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.steps.inputs import content_of
from tokengraft.tasks.store.artifacts import KEY, Store, read_manifest
from tokengraft.tasks.store.migrations import fingerprinted_files
from tokengraft.tasks.store.ownership import digest
from tokengraft.tasks.store.run_record import read_record

_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/[0-9a-f]{40}$")


def public_name(store: Store, reference: str) -> str:
    """A Hub id as it is, and a folder by a name that is neither its path nor a hash."""
    if not (folder := Path(reference)).is_absolute():
        return reference
    if cached := _IN_HUB_CACHE.search(reference):
        return cached[1].replace("--", "/")
    run, source, _ = _maker(store, folder)
    if run:
        return f"{run} (from {public_name(store, source).rpartition('/')[2]})" if source else run
    return "an earlier result of tokengraft" if KEY.fullmatch(folder.name) else folder.name


def source_folder(store: Store, key: str | None, pin: Pin, fingerprint: str) -> Path | None:
    """The copy under `key`, or else the source itself, if its tokenizer still has this fingerprint."""
    if key and (copy := store.find(key)) and copy.manifest["fingerprint"] == fingerprint:
        return copy.folder
    with suppress(OSError):
        folder = folder_at_hand(pin)
        if folder and (pin.revision or has_fingerprint(store, folder, fingerprint)):
            return folder
    return None


def has_fingerprint(store: Store, folder: Path, fingerprint: str, with_weights: bool = False) -> bool:
    """Over the files that this release reads, or over those that an earlier one read."""
    weights = weight_paths(folder) if with_weights else []
    return any(content_of(paths + weights, store.hashes.of) == fingerprint for paths in fingerprinted_files(folder))


def copy_source(store: Store, pin: Pin, fingerprint: str) -> str | None:
    """The copy's key, or None if the source has changed or gone. Runs of one source share a copy."""
    if not (folder := source_folder(store, None, pin, fingerprint)):
        return None
    # An earlier run's model is under the licence of that run's source.
    cards = {path.name: path for path in card_paths(_maker(store, folder)[2] or folder)}
    key = f"source-{digest([fingerprint, content_of(list(cards.values()), store.hashes.of)])}"
    work = store.work_folder(key)
    with store.locks.hold(work.lock):
        if not store.find(key):
            store.clear_work(work)
            for name, path in ({str(one.relative_to(folder)): one for one in tokenizer_paths(folder)} | cards).items():
                copy = work.out / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            store.publish(key, {"fingerprint": fingerprint})
    return key


def _maker(store: Store, folder: Path) -> tuple[str | None, str | None, Path | None]:
    """Of a folder that a run made: that run's name and, while it has the same source, that and the copy of it."""
    home = Store(folder.parent.parent) if folder.is_dir() and KEY.fullmatch(folder.name) else store
    manifest = read_manifest(folder) or store.manifest(folder.name)
    run = manifest.get("built_by", {}).get("run")
    with suppress(InputError):
        record = read_record(home, run) if run else None
        if record and manifest["ingredients"]["inputs"].get("model") == record.inputs.fingerprints["model"]:
            return run, record.workflow.model, home.folder(record.source) if record.source else None
    return run, None, None
