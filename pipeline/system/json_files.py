"""JSON files, read with a clear error and written whole or not at all."""

import json
from pathlib import Path
from typing import Any

from tokengraft.pipeline.system.atomic import replacing
from tokengraft.pipeline.system.errors import InputError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    """The file's object, or an empty one if there is no file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); restore or delete it.") from error


def json_bytes(content: Json) -> bytes:
    # backslashreplace spells the lone surrogates of undecodable file names as JSON escapes.
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def write_json(path: Path, content: Json) -> None:
    with replacing(path) as draft:
        draft.write_bytes(json_bytes(content))
