"""Which parts of an architecture depend on token ids, found by building it with no weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from tokengraft.pipeline.hub.model_config import config_problem, kind_entry
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.json_files import read_json


def auto_class(folder: Path) -> Any:
    return getattr(transformers, kind_entry(read_json(folder / "config.json")).auto_class)


def skeleton(folder: Path) -> PreTrainedModel:
    """The architecture, with no memory behind its weights."""
    declared = read_json(folder / "config.json")
    if problem := config_problem(declared):
        raise InputError(f"The model in {folder} {problem}.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not config.is_encoder_decoder:
            with torch.device("meta"):
                return auto_class(folder).from_config(config, trust_remote_code=False)
    except Exception as error:  # each architecture validates its config in a way of its own
        cause = "it needs code from its own repository" if "auto_map" in declared else first_line(error)
        raise InputError(
            f"transformers cannot build the {declared.get('model_type')} model in {folder} ({cause}); "
            "upgrade transformers or choose another model."
        ) from error
    raise InputError(f"The model in {folder} {config_problem(declared | {'is_encoder_decoder': True})}.")


def module_name(model: PreTrainedModel, module: torch.nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is module)


def bias_names(model: PreTrainedModel) -> list[str]:
    """Every name of the head's bias. BERT's kind keeps a second one on the module around the head."""
    head = model.get_output_embeddings()
    if head.bias is None:
        return []
    name = module_name(model, head)
    outer = name.rpartition(".")[0]
    twin = getattr(model.get_submodule(outer), "bias", None)
    has_twin = bool(outer) and isinstance(twin, torch.Tensor) and twin.shape == head.bias.shape
    return [f"{name}.bias", *([f"{outer}.bias"] if has_twin else [])]


def pad_relative_positions(model: PreTrainedModel) -> str | None:
    """The name of the position table, if the model counts positions from its pad id as RoBERTa does."""
    tables = (name for name, module in model.named_modules() if getattr(module, "padding_idx", None) is not None)
    return next((name for name in tables if "position" in name.rpartition(".")[2]), None)


def rebuilt(model: PreTrainedModel, **changes: object) -> PreTrainedModel:
    """A skeleton of the model with these settings changed, to see what depends on them."""
    config = copy.deepcopy(model.config)
    for key, value in changes.items():
        setattr(config.get_text_config(), key, value)
    with torch.device("meta"):
        return type(model)(config)


def check_supported(model: PreTrainedModel) -> None:
    """Refuse a model in which anything that we cannot remap depends on token ids."""
    if problem := config_problem(model.config.to_dict() | {"architectures": [type(model).__name__]}):
        raise InputError(f"This model {problem}.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or not isinstance(head, torch.nn.Linear):
        raise InputError(f"A {type(model).__name__} has no plain embedding and linear head; choose another model.")
    handled = {f"{module_name(model, embedding)}.weight", f"{module_name(model, head)}.weight", *bias_names(model)}
    handled.add(f"{pad_relative_positions(model)}.weight")
    grown = rebuilt(model, vocab_size=model.config.get_text_config().vocab_size + 1).state_dict()
    others = [name for name, part in model.state_dict().items() if name in grown and grown[name].shape != part.shape]
    for name, module in model.named_modules():
        # Per-layer token tables have a size of their own.
        if isinstance(module, torch.nn.Embedding) and ("embed_tokens" in name or module.padding_idx is not None):
            others.append(f"{name}.weight")
    if unknown := [name for name in others if name not in handled]:
        raise InputError(
            f"This model's {unknown[0]} depends on token ids and cannot be remapped; choose another model."
        )
