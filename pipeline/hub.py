"""Models and datasets by Hub id or folder, pinned to one revision."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from tokengraft.pipeline.errors import InputError, first_line
from tokengraft.pipeline.json_files import read_json

TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", _INDEX)
_VOCABULARY_TENSOR = re.compile(r"embed|wte|lm_head|output\.weight$")
_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Pin:
    reference: str
    """A Hub id or an absolute folder."""
    revision: str | None
    """None for a folder."""
    has_weights: bool = False
    is_causal: bool = False


def pin_model(reference: str, key: str) -> Pin:
    """`reference` is a folder, a Hub id, or `id@revision`; `key` is the workflow key to blame."""
    if Path(reference).is_dir():
        folder = Path(reference).absolute()
        revision, names = None, [path.name for path in folder.iterdir()]
        reference = str(folder)
    else:
        reference, revision, names = _ask_hub(reference, key)
        folder = fetch(Pin(reference, revision), "tokenizer")
    if not {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"} & set(names):
        raise InputError(
            f"{key} is {reference}, which holds no tokenizer; name a folder or Hub id with tokenizer.json."
        )
    config = read_json(folder / "config.json")
    kinds = config.get("architectures") or ["ForCausalLM"]
    causal = any(re.search("CausalLM|LMHeadModel|ConditionalGeneration", kind) for kind in kinds)
    has_weights = bool(config) and any(fnmatch(name, WEIGHT_FILES[0]) for name in names)
    return Pin(reference, revision, has_weights, bool(config) and causal and not config.get("is_encoder_decoder"))


def _ask_hub(reference: str, key: str) -> tuple[str, str, list[str]]:
    repository, _, revision = reference.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository) or Path(reference).exists():
        raise InputError(f"{key} is {reference}, which is neither a folder nor a Hub id; check the path.")
    from huggingface_hub import HfApi, try_to_load_from_cache

    try:
        info = HfApi().model_info(repository, revision=revision or None, timeout=_TIMEOUT_SECONDS)
        return repository, str(info.sha), [file.rfilename for file in info.siblings or []]
    except Exception as error:  # the client's errors share no base class with those of its transport
        for name in TOKENIZER_FILES:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision or None), str):
                snapshot = Path(cached).parent
                return repository, snapshot.name, [path.name for path in snapshot.iterdir()]
        raise InputError(
            f"{key} is {reference}, which is no folder and could not be found on the Hub ({_cause(error)}); "
            "check its spelling and your connection, or log in with `hf auth login`."
        ) from error


def pin_dataset(name: str) -> Pin:
    if Path(name).is_dir():
        return Pin(str(Path(name).absolute()), None)
    from huggingface_hub import HfApi

    repository, _, revision = name.partition("@")
    try:
        return Pin(
            repository, HfApi().dataset_info(repository, revision=revision or None, timeout=_TIMEOUT_SECONDS).sha
        )
    except Exception as error:
        raise InputError(
            f"The dataset {name} could not be reached on the Hub ({_cause(error)}); "
            "check your connection, or give local text with --corpus."
        ) from error


def _cause(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else "offline mode" if os.environ.get("HF_HUB_OFFLINE") else first_line(error)


def fetch(pin: Pin, part: Literal["tokenizer", "rows", "weights"]) -> Path:
    """The folder, with the tokenizer and configs, and on request the embedding's shards or all the weights."""
    if pin.revision is None:
        if not Path(pin.reference).is_dir():
            raise InputError(f"The folder {pin.reference} is gone; restore it, or run again with its new path.")
        return Path(pin.reference)
    folder = _download(pin, [*TOKENIZER_FILES, *([] if part == "tokenizer" else [_INDEX, "model.safetensors"])])
    if part != "tokenizer" and (shards := read_json(folder / _INDEX).get("weight_map")):
        wanted = {file for name, file in shards.items() if part == "weights" or _VOCABULARY_TENSOR.search(name)}
        _download(pin, sorted(wanted))
    return folder


def _download(pin: Pin, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(pin.reference, revision=pin.revision, allow_patterns=names))
    except Exception as error:
        raise InputError(
            f"{pin.reference} could not be downloaded ({_cause(error)}); "
            "check your connection, or accept its terms and log in with `hf auth login`."
        ) from error
