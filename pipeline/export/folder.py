"""The folder that an export writes into."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokengraft.pipeline.errors import InputError

_DRAFT = ".unfinished-export"


@contextmanager
def export_folder(out: Path) -> Iterator[Path]:
    """Its files reach `out` only if all are written. `out` must be empty, since a stale file can win on loading."""
    if out.exists() and (not out.is_dir() or any(path.name != _DRAFT for path in out.iterdir())):
        raise InputError(f"{out} is not an empty folder; remove it, or export to another.")
    draft = out / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # of an export that was killed
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}); export to another folder.") from error
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(out / path.name)
    finally:
        shutil.rmtree(draft)


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
