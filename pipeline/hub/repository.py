"""Models and datasets by Hub id or folder, pinned to one revision."""

import errno
import logging
import re
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, TypeVar

from tokengraft.pipeline.hub.model_config import (
    MARIAN,
    MODULE_FILES,
    SPM_FILES,
    folder_kind,
    folder_problem,
    is_bf16,
    translation_prefixes,
    translator_class,
)
from tokengraft.pipeline.system.errors import InputError, Unavailable, redact
from tokengraft.pipeline.system.files import read_json

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SIDE_FILES = (*PROCESSOR_FILES, "video_preprocessor_config.json", "chat_template.json", *MODULE_FILES)
"""What a processor or sentence-transformers reads. None depends on the vocabulary, so a result gets copies."""
SENTENCEPIECE_FILES = ("tokenizer.model", "tokenizer.model.v*", "spiece.model", "sentencepiece*.model", "spm.model")
TEKKEN_FILE = "tekken.json"
TOKENIZER_FILES = (
    *SIDE_FILES,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *SENTENCEPIECE_FILES,
    *SPM_FILES[MARIAN],
    TEKKEN_FILE,
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What a folder's weights are found through, in order of preference.
_ENTRIES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_CARD_FILES = ("README.md", *LICENCE_FILES)
_VOCABULARY_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES, TEKKEN_FILE, "vocab.json", "vocab.txt")
_VOCABULARY_TENSOR = re.compile(r"embed|shared|wte|lm_head|predictions|output\.weight$")
_TIMEOUT_SECONDS = 15
_TIMEOUT_SECONDS_IF_CACHED = 3
_PARALLEL_DOWNLOADS = 4

_BUSY = (429, 503)
_WAITS_SECONDS = (1.0, 2.0, 4.0, 8.0)
_LONGEST_WAIT_SECONDS = 60
_LOG_IN = "log in with `hf auth login`"
# By class name, because the client and its transport have moved and renamed their modules between versions.
_FAULTS = {
    "OfflineModeIsEnabled": "offline mode is on; unset HF_HUB_OFFLINE",
    "GatedRepoError": f"it is gated; accept its terms on the Hub and {_LOG_IN}",
    "RevisionNotFoundError": "the Hub has no such revision of it; check what follows the @",
    "RepositoryNotFoundError": f"the Hub has no such repository, or it is private; check its spelling, or {_LOG_IN}",
    "TimeoutException": "the Hub took too long to answer; try again later",
    "TimeoutError": "the Hub took too long to answer; try again later",
    "LocalProtocolError": f"the Hub token is malformed; correct HF_TOKEN, or {_LOG_IN}",
    "TransportError": "the Hub cannot be reached; check your connection, proxy and HF_ENDPOINT",
    "ConnectionError": "the Hub cannot be reached; check your connection, proxy and HF_ENDPOINT",
}
_STATUSES = {
    401: f"the Hub refused the token (HTTP 401); {_LOG_IN}",
    403: f"the Hub denies access to it (HTTP 403); ask for access, or {_LOG_IN}",
    404: "the Hub does not have it (HTTP 404); check its spelling",
    429: f"the Hub is limiting requests (HTTP 429); try again later, or {_LOG_IN}",
}

Part = Literal["tokenizer", "embeddings", "weights"]
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Pin:
    reference: str
    """A Hub id or an absolute folder."""
    revision: str | None
    """None for a folder."""
    has_weights: bool = False
    is_causal: bool = False
    is_masked: bool = False
    problem: str | None = None
    """Why it is no usable model, as the end of a sentence about it; its tokenizer may still serve."""
    files: list[str] = field(default_factory=list)
    """Those of the repository's files that we read. Empty if the Hub could not be asked."""
    is_bf16: bool = False
    is_chat: bool = False
    """Whether it is causal and has a chat template."""
    translates_by: Literal["codes", "prefixes"] | None = None

    @property
    def is_task_model(self) -> bool:
        """Whether it is judged by its outputs staying the same, and not by how it predicts text."""
        return not (self.is_causal or self.is_masked or self.problem)

    def require_model(self, key: str) -> None:
        """Refuse all but a supported model with weights; `key` is the workflow key to blame."""
        if self.problem:
            raise InputError(f"{key} is {self.reference}, which {self.problem}.")


def pin_model(reference: str, key: str) -> Pin:
    """`reference` is a folder, a Hub id, or `id@revision`; `key` is the workflow key to blame."""
    no_weights = "has neither model.safetensors nor pytorch_model.bin; save its weights with save_pretrained"
    if Path(reference).is_dir():
        return _described(Pin(str(folder := Path(reference).absolute()), None), folder, key, no_weights)
    repository, _, wanted = reference.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository) or Path(reference).exists() or "hf_" in wanted:
        raise InputError(f"{key} is {redact(reference)}, which is neither a folder nor a Hub id; check the path.")
    cached = _cached_snapshot(repository, wanted)
    try:
        revision, names = _ask_hub(repository, wanted, hurry=cached is not None)
    except Exception as error:
        fault = hub_fault(error)
        if cached is None:  # not chained, since the client's own message may quote a URL with a password in it
            raise InputError(f"{key} is {redact(repository)}, which is no folder, and {fault}.") from None
        log.info("Using the cached %s, because %s.", repository, fault)
        return _described(Pin(repository, cached.name), cached, key, f"has no weights in the cache, and {fault}")
    pin = Pin(repository, revision, files=_files_read(names))
    folder = _download(repository, revision, list(filter(_is_tokenizer_file, pin.files)))
    with suppress(InputError):  # only an export reads them, and it says so if it finds no licence
        _download(repository, revision, [name for name in _CARD_FILES if name in names])
    if not (wanted and revision.startswith(wanted)):  # a commit names its own snapshot
        _note_commit(_repository_cache(repository), wanted, revision)
    return _described(pin, folder, key, no_weights)


def has_chat_template(folder: Path) -> bool:
    own = read_json(folder / "tokenizer_config.json").get("chat_template")
    return (folder / "chat_template.jinja").is_file() or bool(own or processor_template(folder))


def processor_template(folder: Path) -> str | None:
    """From the files that transformers reads for a processor, and not for a tokenizer."""
    found = (read_json(folder / name).get("chat_template") for name in ("chat_template.json", "processor_config.json"))
    return next(filter(None, found), None)


def pin_dataset(name: str) -> Pin:
    if Path(name).is_dir():
        return Pin(str(Path(name).absolute()), None)
    from huggingface_hub import HfApi

    repository, _, revision = name.partition("@")
    cache = _repository_cache(repository, "datasets")
    known = _noted_commit(cache, branch := revision.replace("/", "--"))  # so that a corpus is found again offline
    try:
        info = retried(
            lambda: HfApi().dataset_info(repository, revision=revision or None, timeout=_TIMEOUT_SECONDS),
            hurry=known is not None,
        )
    except Exception as error:
        if known:
            return Pin(repository, known)
        raise InputError(
            f"The dataset {redact(name)} cannot be read: {hub_fault(error)}, or give local text with --corpus."
        ) from None
    _note_commit(cache, branch, str(info.sha))
    return Pin(repository, info.sha)


def fetch(pin: Pin, part: Part) -> Path:
    """The folder, with the tokenizer and configs, and on request the embeddings' shards or all the weights.

    The Hub is asked only for what the cache lacks.
    """
    if pin.revision is None:
        if not Path(pin.reference).is_dir():
            raise InputError(f"The folder {pin.reference} is gone; restore it, or run again with its new path.")
        return Path(pin.reference)
    files = pin.files or _list_again(pin.reference, pin.revision, needs_weights=part != "tokenizer")
    entry = "" if part == "tokenizer" else _entry(files)
    folder = _download(
        pin.reference, pin.revision, [name for name in files if _is_tokenizer_file(name) or name == entry]
    )
    if entry.endswith(".json"):
        shards = read_json(folder / entry).get("weight_map", {})
        wanted = {file for name, file in shards.items() if part == "weights" or _VOCABULARY_TENSOR.search(name)}
        _download(pin.reference, pin.revision, sorted(wanted))
    return folder


def folder_at_hand(pin: Pin) -> Path | None:
    """Without asking the Hub."""
    if pin.revision:
        return _cached_snapshot(pin.reference, pin.revision)
    return Path(pin.reference) if Path(pin.reference).is_dir() else None


def card_paths(folder: Path) -> list[Path]:
    return [folder / name for name in _CARD_FILES if (folder / name).is_file()]


def tokenizer_paths(folder: Path) -> list[Path]:
    return sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))


def side_paths(folder: Path) -> list[Path]:
    return sorted(path for pattern in SIDE_FILES for path in folder.glob(pattern))


def listed_files(folder: Path) -> list[Path]:
    """The weight files that the folder should hold."""
    entry = _entry([name for name in _ENTRIES if (folder / name).exists()])
    return _shards(folder, entry) if entry.endswith(".json") else [folder / entry] if entry else []


def weight_paths(folder: Path) -> list[Path]:
    """Those that are there. Shards may have any name, and a folder may hold a second copy that is never read."""
    return sorted(filter(Path.exists, {folder / INDEX, *_shards(folder, INDEX), *listed_files(folder)}))


def retried(ask: Callable[[], _Answer], hurry: bool = False) -> _Answer:
    """Asks again while the Hub is busy. With `hurry`, for an answer that the cache can stand in for, once and soon."""
    waits = _WAITS_SECONDS[:1] if hurry else _WAITS_SECONDS
    for wait in waits:
        try:
            return ask()
        except Exception as error:  # the client's errors share no base class with those of its transport
            if getattr(response := _response(error), "status_code", None) not in _BUSY:
                raise
            wait = max(wait, _seconds_asked(response.headers))
            if wait > (waits[0] if hurry else _LONGEST_WAIT_SECONDS):
                raise
        time.sleep(wait)
    return ask()


def hub_fault(error: BaseException) -> str:
    """The cause and the mend, as the end of a sentence. In our own words, since the client's can quote a secret."""
    cause: BaseException | None = error
    while cause is not None:
        if fault := next((_FAULTS[kind.__name__] for kind in type(cause).__mro__ if kind.__name__ in _FAULTS), None):
            return fault
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return _STATUSES.get(status, f"the Hub is failing (HTTP {status}); try again later")
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return "the Hub's cache folder is full or read-only; free some space, or set HF_HOME to another folder"
        cause = cause.__cause__
    return f"the Hub's answer could not be used ({type(error).__name__}); check HF_ENDPOINT, or try again later"


def _described(pin: Pin, folder: Path, key: str, no_weights: str) -> Pin:
    """With what its small files, which are in `folder`, say of it."""
    names = pin.files or _names_in(folder)
    if not any(fnmatch(name, pattern) for name in names for pattern in _VOCABULARY_FILES):
        raise InputError(
            f"{key} is {pin.reference}, which holds no tokenizer; name a folder or Hub id with tokenizer.json."
        )
    config, problem = read_json(folder / "config.json"), folder_problem(folder)
    has_weights, kind = bool(config and _entry(names)), None if problem else folder_kind(folder)
    return replace(
        pin,
        has_weights=has_weights,
        is_causal=kind == "causal",
        is_masked=kind == "masked",
        problem=problem or (None if has_weights else no_weights),
        is_bf16=is_bf16(config),
        is_chat=kind == "causal" and has_chat_template(folder),
        translates_by="codes" if translator_class(folder) else "prefixes" if translation_prefixes(config) else None,
    )


def _seconds_asked(headers: Mapping[str, str]) -> int:
    """The Hub itself says it in `RateLimit`: no requests remain, and the window ends in `t` seconds."""
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 0


def _response(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _entry(names: Collection[str]) -> str:
    return next((name for name in _ENTRIES if name in names), "")


def _shards(folder: Path, index: str) -> list[Path]:
    return [folder / name for name in sorted(set(read_json(folder / index).get("weight_map", {}).values()))]


def _is_tokenizer_file(name: str) -> bool:
    return ".." not in name and any(fnmatch(name, pattern) for pattern in TOKENIZER_FILES)


def _ask_hub(repository: str, revision: str, hurry: bool = False) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi

    timeout = _TIMEOUT_SECONDS_IF_CACHED if hurry else _TIMEOUT_SECONDS
    info = retried(lambda: HfApi().model_info(repository, revision=revision or None, timeout=timeout), hurry)
    return str(info.sha), [file.rfilename for file in info.siblings or []]


def _list_again(repository: str, revision: str, needs_weights: bool) -> list[str]:
    cached = _cached_snapshot(repository, revision)
    if cached and (not needs_weights or listed_files(cached)):
        return _files_read(_names_in(cached))
    try:
        return _files_read(_ask_hub(repository, revision)[1])
    except Exception as error:
        raise Unavailable(f"{repository} is not in the cache, and {hub_fault(error)}.") from None


def _download(repository: str, revision: str, names: list[str]) -> Path:
    from huggingface_hub import hf_hub_download

    def download(name: str) -> None:
        try:
            retried(lambda: hf_hub_download(repository, name, revision=revision))
        except Exception as error:
            raise Unavailable(f"{name} of {repository} could not be downloaded: {hub_fault(error)}.") from None

    folder = _repository_cache(repository) / "snapshots" / revision
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        list(pool.map(download, [name for name in names if not (folder / name).exists()]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return folder


def _repository_cache(repository: str, kind: str = "models") -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"{kind}--{repository.replace('/', '--')}"


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    cache = _repository_cache(repository)
    snapshot = cache / "snapshots" / (_noted_commit(cache, revision) or revision or "main")
    return snapshot if any(any(snapshot.glob(pattern)) for pattern in _VOCABULARY_FILES) else None


def _noted_commit(cache: Path, branch: str) -> str | None:
    note = cache / "refs" / (branch or "main")
    return note.read_text().strip() if note.is_file() else None


def _note_commit(cache: Path, branch: str, commit: str) -> None:
    """For offline use. The client's `resolve_revision` does this too, but has no time limit and logs its errors."""
    if ".." not in branch:
        with suppress(OSError):  # a read-only cache
            if _noted_commit(cache, branch) != commit:
                (note := cache / "refs" / (branch or "main")).parent.mkdir(parents=True, exist_ok=True)
                note.write_text(commit)


def _names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *tokenizer_paths(folder)]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _files_read(names: list[str]) -> list[str]:
    converted = {name.replace("model.safetensors", "pytorch_model.bin") for name in names if name.endswith(SINGLE_FILE)}
    return sorted(name for name in set(names) - converted if _is_tokenizer_file(name) or name == _entry(names))
