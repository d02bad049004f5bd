"""Files and folders that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to make the file or link that then takes the place of `path`."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def publish_folder(draft: Path, destination: Path) -> None:
    """By one rename. It is on the disk when this returns, so what it supersedes may be deleted."""
    for path in filter(Path.is_file, draft.rglob("*")):
        _flush(path)
    draft.rename(destination)
    _flush(destination.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
