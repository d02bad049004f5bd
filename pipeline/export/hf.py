"""A self-contained Hugging Face folder."""

import re
from pathlib import Path
from typing import Any

from tokengraft.pipeline.checkpoint.architecture import auto_class
from tokengraft.pipeline.checkpoint.auto_tokenizer import PLAIN_TOKENIZER_FILE, check_loads_faithfully, keep_pipeline
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import copy_side_files
from tokengraft.pipeline.checkpoint.tensor_files import copy_file
from tokengraft.pipeline.export.card import write_card
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.hub.repository import INDEX, listed_files
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

# Copied and not saved again, so that a later release exports the tokenizer that the run was scored with.
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", PLAIN_TOKENIZER_FILE)
# Libraries note where they read a model from. A label or a token may look like a path too, so the key must say so.
_PATH_KEY, _LOCAL = re.compile(r".*(path|file|dir|folder)"), re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")
_USAGE = """```python
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)  # this folder, or its Hub id
model = {auto}.from_pretrained(folder)
```"""


_SENTENCE_USAGE = """```python
from sentence_transformers import {wrapper}

model = {wrapper}(folder)  # this folder, or its Hub id
```"""


def export_hf(model_folder: Path, out: Path, facts: Json) -> Json:
    """Real copies of just the files that a model needs, with a model card."""
    checked = copy_model(model_folder, out)
    write_card(model_folder, out, facts, *_library_and_usage(model_folder))
    pretokenizer = llama_cpp_pretokenizer(load_vocabulary(model_folder).definition)
    return {"format": "hf", "auto_tokenizer": checked, "llama_cpp_pretokenizer": pretokenizer}


def copy_model(model_folder: Path, out: Path) -> Json:
    """Returns what checking the stock tokenizer found."""
    read_layout(model_folder).check_whole()
    files = [
        *listed_files(model_folder),
        *(model_folder / name for name in (INDEX, "generation_config.json", *_TOKENIZER)),
    ]
    out.mkdir()
    for path in track([path for path in files if path.exists()], "copying files"):
        copy_file(path, out / path.name)
    copy_side_files(model_folder, out)
    write_json(out / "config.json", _for_both_versions(read_json(model_folder / "config.json")))
    for path in out.rglob("*config*.json"):
        if (public := _without_paths(content := read_json(path))) != content:
            write_json(path, public)
    keep_pipeline(out)
    return check_loads_faithfully(out)


def _without_paths(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    return {
        key: _without_paths(value)
        for key, value in given.items()
        if not (isinstance(value, str) and _PATH_KEY.fullmatch(key) and _LOCAL.match(value))
    }


def _library_and_usage(folder: Path) -> tuple[str, str]:
    if wrapper := {"embedding": "SentenceTransformer", "reranker": "CrossEncoder"}.get(folder_kind(folder) or ""):
        return "sentence-transformers", _SENTENCE_USAGE.format(wrapper=wrapper)
    return "transformers", _USAGE.format(auto=auto_class(folder).__name__)


def _for_both_versions(config: Json) -> Json:
    """transformers 4 does not read version 5's `rope_parameters`, and would quietly use its own defaults."""
    if config.get("text_config"):
        return config | {"text_config": _for_both_versions(config["text_config"])}
    by_layer: Json = config.get("rope_parameters") or {}
    rope: Json = by_layer.get("full_attention") or by_layer
    neox = config.get("model_type") == "gpt_neox"
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    older = {
        "rotary_emb_base" if neox else "rope_theta": rope.get("rope_theta"),
        "rotary_pct" if neox else "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "rope_scaling": None if rope.get("rope_type", "default") == "default" else scaling,
        "rope_local_base_freq": by_layer.get("sliding_attention", {}).get("rope_theta"),
    }
    return config | {key: value for key, value in older.items() if value is not None and key not in config}
