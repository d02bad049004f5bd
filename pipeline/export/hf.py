"""A self-contained Hugging Face folder, which vLLM reads too, and the check that it computes what the run made."""

import logging
import re
import shutil
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from tokengraft.pipeline.checkpoint.architecture import auto_class, skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import (
    PLAIN_TOKENIZER_FILE,
    check_loads_faithfully,
    copy_side_files,
    keep_pipeline,
    stock_tokenizer,
)
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.export.card import CardFacts, write_card
from tokengraft.pipeline.hub.model_config import SPM_FILES, folder_kind, is_served_tied, translator_class
from tokengraft.pipeline.hub.repository import INDEX, listed_files
from tokengraft.pipeline.model.loading import context_limit, shared_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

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
_NOT_IN_VLLM = {"masked": "fills masks", "spans": "marks answer spans", "seq2seq": "is an encoder-decoder"}
_COMPARED_CHARACTERS = 40


def check_hf(folder: Path, workflow: Workflow) -> None:
    if problem := ignored_head(folder):
        log.warning("Serve it only with transformers: %s. A new run from a tied source stays tied.", problem)


def check_vllm(folder: Path, workflow: Workflow) -> None:
    if does := _NOT_IN_VLLM.get(folder_kind(folder) or ""):
        raise InputError(f"export names vllm, which does not serve a model that {does}; drop vllm from export.")
    if problem := ignored_head(folder):
        raise InputError(f"export names vllm, but {problem}; choose a tied model, or drop vllm from export.")
    if workflow.init.embedding_rows or workflow.init.pad_to_multiple > 1:
        log.warning(
            "vLLM ignores suppress_tokens, so it may sample a spare embedding; "
            "remove init.embedding_rows and init.pad_to_multiple unless this is a draft model."
        )


def ignored_head(folder: Path) -> str | None:
    """Why vLLM would silently predict otherwise than transformers, if it would. It reads weights that are there."""
    model = skeleton(folder)
    lm_head = model.get_output_embeddings()
    if lm_head is None or not is_served_tied(model.config.to_dict()):
        return None
    has_weights = (files := listed_files(folder)) and all(map(Path.exists, files))
    if read_layout(folder).tied if has_weights else lm_head.weight is model.get_input_embeddings().weight:
        return None
    return f"this {model.config.get_text_config().model_type} model has an untied LM head, which vLLM would ignore"


def export_hf(model: Path, out: Path, facts: CardFacts, quantize: None = None) -> Json:
    """Real copies of just the files that a model needs, with a model card."""
    checked = _copy_model(model, out)
    write_card(model, out, facts, *library_and_usage(model))
    pretokenizer = llama_cpp_pretokenizer(load_vocabulary(model).definition)
    return {"auto_tokenizer": checked, "llama_cpp_pretokenizer": pretokenizer}


def tokenizer_round_trip(source: Vocabulary, target: Vocabulary, passages: Sequence[str]) -> Figures:
    """A passage is changed if it comes back neither as it was nor as the source gives it back.

    Where the source lacks its characters, it may come back as the source's normalizer leaves it.
    """
    normalizer = source.tokenizer.normalizer

    def is_changed(text: str, old: str, new: str) -> bool:
        if old.strip() == text:
            return new.strip() != text
        forms = (text, old, normalizer.normalize_str(text) if normalizer else text)
        return "".join(new.split()) not in ("".join(form.split()) for form in forms)

    returned = (map(vocabulary.decode, vocabulary.encode(passages)) for vocabulary in (source, target))
    changed = sum(map(is_changed, passages, *returned))
    return {"changed_passages": round(changed / len(passages), 4), "reads_bytes": target.reads_bytes}


def export_round_trip(folder: Path, scratch: Path, passages: Sequence[str], runtime: Runtime) -> Figures:
    """Does an export, loaded the stock way, compute what the run made? `scratch` does not exist yet.

    The difference is a share of the largest output.
    """
    try:
        _copy_model(folder, scratch)
        tokenizer = stock_tokenizer(scratch)
        stock = tokenizer(list(passages), add_special_tokens=False)["input_ids"]
        own = deepcopy(load_vocabulary(folder).tokenizer)
        own.encode_special_tokens = tokenizer.split_special_tokens
        saved = [one.ids for one in own.encode_batch_fast(list(passages), add_special_tokens=False)]
        if translator_class(folder) in SPM_FILES:  # SentencePiece may break a tie the other way
            stock, saved = list(map(sorted, stock)), list(map(sorted, saved))
        framed = own.encode(passages[0][:_COMPARED_CHARACTERS]).ids
        exported, made = (_outputs(one, framed, runtime) for one in (scratch, folder))  # later steps read the second
    except InputError as error:
        return {"export_problem": str(error)}
    difference = (made - exported).abs().max() / made.abs().max().clamp(min=1e-12)
    return {
        "other_ids": round(sum(a != b for a, b in zip(stock, saved, strict=True)) / len(saved), 4),
        "output_difference": float(difference.nan_to_num(1.0)),
    }


@torch.inference_mode()
def _outputs(folder: Path, ids: list[int], runtime: Runtime) -> torch.Tensor:
    model = shared_model(folder, runtime)
    input_ids = torch.tensor([ids[-context_limit(model) :]], device=model.device)
    decoder = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=input_ids, **decoder)[0].float().cpu()


def _copy_model(model: Path, out: Path) -> Json:
    """Returns what checking the stock tokenizer found."""
    read_layout(model).check_whole()
    files = [*listed_files(model), *(model / name for name in (INDEX, "generation_config.json", *_TOKENIZER))]
    if own := SPM_FILES.get(translator_class(model) or ""):
        files += [model / name for name in (*own, "vocab.json")]
    out.mkdir()
    for path in track([path for path in files if path.exists()], "copying files"):
        shutil.copyfile(path, out / path.name)
    copy_side_files(model, out)
    write_json(out / "config.json", _for_both_versions(read_json(model / "config.json")))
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


def library_and_usage(folder: Path) -> tuple[str, str]:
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
