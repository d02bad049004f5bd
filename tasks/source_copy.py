"""A copy of the source's tokenizer and licence in the store, so that reports and exports outlive the source."""

import shutil
from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.hub.repository import (
    PROCESSOR_FILES,
    Pin,
    card_paths,
    folder_at_hand,
    side_paths,
    tokenizer_paths,
    weight_paths,
)
from tokengraft.tasks.first_release import fingerprinted
from tokengraft.tasks.hashing import digest
from tokengraft.tasks.inputs import content_of
from tokengraft.tasks.store import Store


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
    paths, weights = tokenizer_paths(folder), weight_paths(folder) if with_weights else []
    without_sides = [path for path in paths if path.name in PROCESSOR_FILES or path not in side_paths(folder)]
    readings = (paths, without_sides, fingerprinted(without_sides))
    return any(content_of(read + weights, store.hashes.of) == fingerprint for read in readings)


def copy_source(store: Store, pin: Pin, fingerprint: str) -> str | None:
    """The copy's key, or None if the source has changed or gone. Runs of one source share a copy."""
    if not (folder := source_folder(store, None, pin, fingerprint)):
        return None
    key = f"source-{digest([fingerprint, content_of(card_paths(folder), store.hashes.of)])}"
    work = store.work_folder(key)
    with store.locks.hold(work.lock):
        if not store.find(key):
            store.clear_work(work)
            for path in (*tokenizer_paths(folder), *card_paths(folder)):
                copy = work.out / path.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            store.publish(key, {"fingerprint": fingerprint})
    return key
