"""The files that sentence-transformers keeps beside a model."""

import json
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json

MODULE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
    "[0-9]_*/pytorch_model.bin",
)
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder, in the order that they run."""
    path = folder / "modules.json"
    try:
        listed = json.loads(path.read_bytes()) if path.exists() else []
        return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is no list of modules; download or save the model again.") from None


def is_sentence_encoder(folder: Path) -> bool:
    return any(name == "Pooling" for name, _ in modules_of(folder))


def modules_problem(folder: Path) -> str | None:
    for name, place in modules_of(folder):
        if name not in _KNOWN:
            return f"has a {name} module; only Transformer, Pooling, Dense and Normalize are carried over"
        if name == "Transformer" and place != folder:
            return f"keeps its transformer in {place.name}; load it with sentence-transformers and save it again"
        if name in ("Pooling", "Dense") and not (place.parent == folder and place.match("[0-9]_*")):
            return f"keeps its {name} module in {place}; load it with sentence-transformers and save it again"
        if name in ("Pooling", "Dense") and not (place / "config.json").exists():
            return f"lacks {place.name}/config.json; download or copy the model again"
    return None


def sentence_settings(folder: Path) -> Json:
    """`max_seq_length`, `do_lower_case`, `prompts` and `default_prompt_name`, where they are set."""
    return read_json(folder / "config_sentence_transformers.json") | read_json(folder / "sentence_bert_config.json")
