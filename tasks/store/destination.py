"""A folder or file that the user names for a result. It is never written over, and appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.ownership import is_held

_DRAFT = "tokengraft-partial-"
# A draft's lock. Under this name it also keeps backups, and our own corpus reader, out of the draft.
_MARK = "CACHEDIR.TAG"
_KIND_BYTES = 8


def new_folder(given: Path) -> Path:
    """Where it really is, if it is new or empty."""
    folder = Path(os.path.realpath(given.expanduser()))
    above = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    if above == folder and (not folder.is_dir() or set(folder.iterdir()) - set(_dead_drafts(folder))):
        raise InputError(f"{folder} already holds something; name a new or empty folder.")
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise InputError(f"{folder} cannot be made, since {above} is no folder that can be written to; name another.")
    return folder


@contextmanager
def drafting(folder: Path, result: str) -> Iterator[Path]:
    """A scratch folder, whose subfolder `result` then becomes `folder`. It removes what killed commands left there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    for dead in (*_dead_drafts(folder), *_dead_drafts(folder.parent)):
        shutil.rmtree(dead, ignore_errors=True)
    # One that exists is filled from within, since it may be a mount or the working folder.
    with TemporaryDirectory(prefix=_DRAFT, dir=folder if folder.exists() else folder.parent) as scratch:
        draft = Path(scratch)
        with (draft / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (draft / "lock").rename(draft / _MARK)
            yield draft
            if not folder.exists():
                (draft / result).rename(folder)
            elif set(folder.iterdir()) - {draft}:
                raise InputError(f"{folder} has come to hold something; name a new or empty folder.")
            else:
                for path in list((draft / result).iterdir()):
                    path.rename(folder / path.name)


def write_file(store: Store, given: Path, content: bytes) -> Path:
    """It may take the place of an unchanged one of its kind that we wrote earlier."""
    path = given.expanduser().absolute()
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            old = file.read(len(content) + 1)
        if old != content and not (old.startswith(content[:_KIND_BYTES]) and store.ownership.wrote(path)):
            raise InputError(f"{path} already holds something; name a new file.")
    path.write_bytes(content)
    if path.is_file() and not path.is_symlink():
        store.ownership.note(path)
    return path


def _dead_drafts(folder: Path) -> list[Path]:
    return [mark.parent for mark in folder.glob(f"{_DRAFT}*/{_MARK}") if not is_held(mark)]
