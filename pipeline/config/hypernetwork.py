"""A hypernetwork's settings and files. Planning imports this, so it needs no torch."""

import os
from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.config.workflow import within
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, check_format, read_json

FORMAT = 1
CONFIG, WEIGHTS, WORDS = "hypernetwork.json", "hypernetwork.safetensors", "word_counts.json"
DEFAULTS: Json = {
    "tokenizer.mode": "replace",
    "train.tokens": 200_000,
    "train.batch_size": 4,
    "train.body": "frozen",
    "train.self_distillation": 1.0,
}
"""Where they differ from a run's."""
_UNUSED = ("tokenizer", "align", "init", "eval", "export", "matrix", "model", "corpus.parallel")
_UNUSED_IN_TRAINING = ("read_tokens", "from", "rows", "body", "blocks", "body_start", "body_learning_rate", "lora_rank")


def check_keys(keys: list[str]) -> None:
    unused = (*_UNUSED, *(f"train.{key}" for key in (*_UNUSED_IN_TRAINING, "teacher", "teacher_weight", "minutes")))
    for key in keys:
        if within(key, unused):
            raise InputError(f"{key} does nothing for a hypernetwork; remove it, or give it to the run that uses one.")


def read_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG) if folder.is_dir() else {}
    check_format(config, FORMAT, folder)
    if not isinstance(config, dict) or not {"format", "source", "kind", "tokens", "tokens_sha256"} <= config.keys():
        raise InputError(f"{folder} holds no hypernetwork; name a folder that `tokengraft hypernetwork` wrote.")
    return config


def note_source(folder: str, fingerprint: str) -> Json:
    """What the config says of a source that is a folder. Its path stays on this machine, in the Hub's cache."""
    with suppress(OSError):
        (note := _source_note(fingerprint)).parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(folder))
    return {"source_fingerprint": fingerprint}


def source_of(config: Json) -> str:
    """As `pin_model` takes it."""
    if "source_fingerprint" not in config:
        return "@".join(filter(None, (config["source"], config.get("revision"))))
    with suppress(OSError):
        if Path(folder := os.fsdecode(_source_note(config["source_fingerprint"]).read_bytes())).is_dir():
            return folder
    raise InputError(
        f"This hypernetwork serves the folder {config['source']}, which has moved or is on another machine; "
        "pass that folder as `model`."
    )


def _source_note(fingerprint: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "tokengraft", "sources", Path(fingerprint).name)
