"""From the paths that users give to the files that they mean."""

import glob
from pathlib import Path

from tokengraft.pipeline.errors import InputError

_COMPRESSED = (".gz", ".bz2", ".xz")
_KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_UNREAD = (".csv", ".tsv", ".xls", ".xlsx", ".doc", ".docx", ".pdf", ".zip", ".tar", ".zst", ".arrow")
_NOT_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".ico", ".pyc", ".so", ".bin", ".safetensors", ".db")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSED


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def kind_of(path: Path) -> str:
    """jsonl, parquet or text."""
    return _KINDS.get(_suffix(path), "text")


def expand(pattern: str, key: str) -> list[Path]:
    """A file, the visible files under a folder, or a glob's matches, in a fixed order."""
    matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not matches:
        raise InputError(f"{key} names {pattern}, which does not exist; check the path.")
    files = list(dict.fromkeys(file for match in map(Path, matches) for file in _files_in(match)))
    if not any(file.stat().st_size for file in files):
        raise InputError(f"{key} names {pattern}, which is empty; give text, JSONL or Parquet files.")
    for file in files:
        if _suffix(file) in _UNREAD:
            raise InputError(f"{file} is not text, JSONL or Parquet; convert it, or leave it out of {key} with a glob.")
    return files


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and _suffix(file) not in _NOT_TEXT
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
