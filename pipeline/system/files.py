"""Files that appear whole or not at all, and JSON in them."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokengraft.pipeline.system.errors import InputError

Json = dict[str, Any]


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


def read_json(path: Path) -> Json:
    """The file's object, or an empty one if there is no file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); restore or delete it.") from error


def read_dispensable(path: Path) -> Json:
    """Empty if it is missing, unreadable or no object."""
    with suppress(InputError, OSError):
        if isinstance(content := read_json(path), dict):
            return content
    return {}


def check_format(content: object, known: int, path: Path) -> None:
    if isinstance(content, dict) and isinstance(found := content.get("format"), int) and found > known:
        raise InputError(f"{path} has format {found}, but this tokengraft reads up to {known}; upgrade tokengraft.")


def json_bytes(content: Mapping[str, object]) -> bytes:
    # backslashreplace spells the lone surrogates of undecodable file names as JSON escapes.
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(json_bytes(content))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
