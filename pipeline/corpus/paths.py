"""From the paths that users give to the files that they mean."""

import glob
import os
import re
from pathlib import Path

from tokengraft.pipeline.config.stages import CorpusSettings, HubDataset
from tokengraft.pipeline.system.errors import InputError, redact
from tokengraft.pipeline.system.files import read_json

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_SUFFIXES = {
    "json": "json",
    "jsonl": "jsonl ndjson jsonlines",
    "table": "csv tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow feather ipc",
    "text": "txt text",
    "markup": "md markdown rst adoc tex",
    "code": "py pyi js jsx mjs ts tsx java kt scala c h cc cpp hpp cs go rs rb php swift m r jl lua pl hs ml ex erl "
    "clj dart zig sh ps1 sql css html vue f90 cu v sv vhd sol lean asm toml yaml yml",
    "unread": "xls xlsx ods doc docx odt rtf pdf epub zip tar tgz 7z rar lz4",
    "binary": "png jpg jpeg gif webp ico svg mp3 mp4 wav pyc so dll exe bin safetensors db lock",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
RECORD_KINDS = ("json", "jsonl", "table", "parquet", "arrow")
_CLUTTER = re.compile(r"\..*|~\$.*|.*~|__pycache__|__MACOSX|node_modules|Thumbs\.db|desktop\.ini")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model.gguf", "hypernetwork.safetensors")
_MARKS_OF_MADE_FOLDERS = ("CACHEDIR.TAG", "pyvenv.cfg", ".guard", *_WEIGHTS)  # .guard marks an outputs folder
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|citation|dataset_infos?)(\.\w+)?", re.IGNORECASE)


def compression_of(path: Path) -> str | None:
    return _COMPRESSIONS.get(path.suffix.lower())


def kind_of(path: Path) -> str:
    """What the name says that the file holds, under any compression: a key of _SUFFIXES, or `unknown`."""
    plain = path.with_suffix("") if compression_of(path) else path
    return _KINDS.get(plain.suffix.lower(), "unknown")


def sources_of(settings: CorpusSettings) -> dict[str, list[str | HubDataset]]:
    """Every list of sources that is not empty, by dotted key. corpus.parallel is no list, and is not among them."""
    lists = {f"corpus.{key}": getattr(settings, key) for key in ("train", "test", "retain")}
    for name, language in sorted(settings.languages.items()):
        lists |= {f"corpus.languages.{name}.{key}": getattr(language, key) for key in ("train", "test")}
    return {key: list(sources) for key, sources in lists.items() if sources}


def anchor(path: str, folder: Path) -> str:
    """The absolute path that a user in `folder` means, perhaps with `~` or Windows' separators."""
    if not os.path.exists(folder / path):  # noqa: PTH110 (Path.exists raises on overlong names)
        path = os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111 (Path.expanduser raises on unknown users)
    return str((folder / path).absolute())


def anchored(settings: CorpusSettings, folder: Path) -> CorpusSettings:
    def one(source: str | HubDataset) -> str | HubDataset:
        if isinstance(source, str):
            return anchor(source, folder)
        local = anchor(source.dataset, folder)
        # Only a name that cannot be mistaken for the demo's text or another bare Hub id is looked for on disk.
        is_folder = re.search(r"[/\\]|^[.~]", source.dataset) and Path(local).is_dir()
        return source.model_copy(update={"dataset": local}) if is_folder else source

    def lists(section: object, *keys: str) -> dict[str, object]:
        return {key: [one(source) for source in getattr(section, key)] for key in keys}

    update = lists(settings, "train", "test", "retain")
    update["languages"] = {
        name: language.model_copy(update=lists(language, "train", "test"))
        for name, language in settings.languages.items()
    }
    if settings.parallel:
        update["parallel"] = settings.parallel.model_copy(update={"path": anchor(settings.parallel.path, folder)})
    return settings.model_copy(update=update)


def expand(pattern: str, key: str) -> list[Path]:
    """A file, the text files under a folder, or a glob's matches, in a fixed order."""
    named = f"{key} names {redact(pattern)}"
    try:
        matches = _matches(Path(pattern))
        files = list(dict.fromkeys(file for match in matches for file in _files_in(match, key)))
        filled = any(file.stat().st_size for file in files)
    except OSError as error:
        raise InputError(f"{named}, which cannot be read ({error.strerror}); check the path and its rights.") from error
    if not matches:
        raise InputError(f"{named}, which does not exist; check the path.")
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a pipe or a device, which cannot be read twice; save its text to a file.")
        if not os.access(file, os.R_OK):
            raise InputError(f"{file} may not be read; change its permissions, or leave it out of {key}.")
        if kind_of(file) in ("unread", "binary"):
            raise InputError(
                f"{file} is not text, JSON, CSV, Parquet or Arrow; "
                f"unpack or convert it, or leave it out of {key} with a glob."
            )
    if not filled:
        raise InputError(f"{named}, which is empty; give text, JSON, CSV, Parquet or Arrow files.")
    return files


def _matches(pattern: Path) -> list[Path]:
    if pattern.exists():
        return [pattern]
    # The part that exists is taken literally: a project's folder may well have brackets in its name.
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    # What lies in a made folder counts only if the pattern matches nothing else.
    paths = [root / name for name in sorted(found)]
    made = set(filter(_is_made, {above for path in paths for above in (path, *path.parents)} - {root, *root.parents}))
    return [path for path in paths if made.isdisjoint((path, *path.parents))] or paths


def _is_made(path: Path) -> bool:
    return path.is_dir() and any((path / mark).exists() for mark in _MARKS_OF_MADE_FOLDERS)


def _files_in(path: Path, key: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for file in _walk(path, key, set()) if not _is_binary(file)]
    kinds = [kind_of(file) for file in files]

    def size(*wanted: str) -> int:
        return sum(file.stat().st_size for file, kind in zip(files, kinds, strict=True) if kind in wanted)

    mostly_code = kinds.count("code") > sum(kind in (*RECORD_KINDS, "text") for kind in kinds)
    if mostly_code and size("code") > size("jsonl", "parquet", "arrow"):
        # In a source tree, JSON and CSV files are settings and fixtures.
        return [file for file, kind in zip(files, kinds, strict=True) if kind not in (*RECORD_KINDS, "unread")]
    data = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)] or files
    if any(kind in RECORD_KINDS for kind in kinds):
        return [file for file in data if kind_of(file) != "code"]  # the script that fetched the data
    return data


def _walk(folder: Path, key: str, seen: set[Path]) -> list[Path]:
    if folder.resolve() in seen:  # a link back up
        return []
    seen.add(folder.resolve())
    if (folder / "dataset_dict.json").is_file():
        splits = read_json(folder / "dataset_dict.json").get("splits", [])
        wanted = splits[0] if len(splits) == 1 else "test" if key.endswith(".test") else "train"
        if wanted not in splits:
            raise InputError(f"{folder} has no split {wanted!r}; set {key} to the folder of one of {splits}.")
        return _walk(folder / wanted, key, seen)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [folder / shard["filename"] for shard in read_json(folder / "state.json").get("_data_files", [])]
    files = []
    for entry in sorted(folder.iterdir()):
        if _CLUTTER.fullmatch(entry.name):
            continue
        if entry.is_file():
            files.append(entry)
        elif entry.is_dir() and not _is_made(entry):
            files += _walk(entry, key, seen)
    return files


def _is_binary(file: Path) -> bool:
    if kind_of(file) != "unknown" or compression_of(file):
        return kind_of(file) == "binary"
    with file.open("rb") as stream:
        opening = stream.read(1024)
    return b"\0" in opening and not opening.startswith((b"\xff\xfe", b"\xfe\xff", b"PAR1"))
