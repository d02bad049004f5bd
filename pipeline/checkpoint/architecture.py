"""Which parts of an architecture depend on token ids, found by building it with no weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tokengraft.pipeline.hub.model_config import (
    LANGUAGE_MODELS,
    config_problem,
    folder_kind,
    folder_problem,
    kind_entry,
    model_kind,
)
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import read_json


def auto_class(folder: Path) -> Any:
    """A multimodal wrapper is loaded whole, and a sentence encoder without its architecture's decoder."""
    config, name = read_json(folder / "config.json"), kind_entry(folder).auto_class
    declared, model_type = config.get("architectures") or [], config.get("model_type")
    if name == "AutoModelForCausalLM" and MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type) in declared:
        name = "AutoModelForImageTextToText"
    if name == "AutoModel" and any(one.endswith("EncoderModel") for one in declared):
        name = "AutoModelForTextEncoding"
    return getattr(transformers, name)


def skeleton(folder: Path) -> PreTrainedModel:
    """The architecture, with no memory behind its weights."""
    declared = read_json(folder / "config.json")
    if problem := folder_problem(folder):
        raise InputError(f"The model in {folder} {problem}.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(config) not in auto_class(folder)._model_mapping and "auto_map" not in declared:
            raise InputError(
                f"The {config.model_type} model in {folder} is no {kind_entry(folder).task} model that reads text "
                "alone; choose one that is."
            )
        if config.is_encoder_decoder and folder_kind(folder) in LANGUAGE_MODELS:
            raise ValueError("its config.json does not say that it is an encoder-decoder")
        with torch.device("meta"):
            return auto_class(folder).from_config(config, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:  # each architecture validates its config in a way of its own
        cause = "it needs code from its own repository" if "auto_map" in declared else first_line(error)
        raise InputError(
            f"transformers cannot build the {declared.get('model_type')} model in {folder} ({cause}); "
            "upgrade transformers or choose another model."
        ) from error


def kind_name(model: PreTrainedModel) -> str | None:
    classes = [parent.__name__ for parent in type(model).__mro__]
    return model_kind(model.config.to_dict() | {"architectures": classes})


def language_part(model: PreTrainedModel) -> torch.nn.Module:
    """Without a multimodal wrapper's towers."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def input_tables(model: PreTrainedModel) -> dict[str, torch.nn.Embedding]:
    """The embedding, and the modules that share its table, as an encoder's and a decoder's do."""
    weight = model.get_input_embeddings().weight
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Embedding) and module.weight is weight
    }


def vocabulary_names(model: PreTrainedModel) -> set[str]:
    """Of the tensors that have a row for each token."""
    head = model.get_output_embeddings()
    modules = [*input_tables(model), *([] if head is None else [module_name(model, head)])]
    return {*(f"{name}.weight" for name in modules), *bias_names(model)}


def module_name(model: PreTrainedModel, module: torch.nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is module)


def bias_names(model: PreTrainedModel) -> list[str]:
    """Every name of the LM head's bias. BERT's kind keeps a second one on the module around the head."""
    head = model.get_output_embeddings()
    if head is None or head.bias is None:
        return ["final_logits_bias"] if hasattr(model, "final_logits_bias") else []  # BART's kind has it as a buffer
    name = module_name(model, head)
    outer = name.rpartition(".")[0]
    twin = getattr(model.get_submodule(outer), "bias", None)
    has_twin = bool(outer) and isinstance(twin, torch.Tensor) and twin.shape == head.bias.shape
    return [f"{name}.bias", *([f"{outer}.bias"] if has_twin else [])]


def check_supported(model: PreTrainedModel) -> None:
    """Refuse a model in which anything that we cannot remap depends on token ids."""
    name = type(model).__name__
    if problem := config_problem(model.config.to_dict() | {"architectures": [name]}, kind_name(model)):
        raise InputError(f"This model {problem}.")
    if model.main_input_name != "input_ids" or (kind_name(model) == "embedding" and model.config.sub_configs):
        raise InputError(f"A {name} gives no output for text alone; choose a model that does.")
    shifts_labels = hasattr(model, "prepare_decoder_input_ids_from_labels") or model.config.model_type == "m2m_100"
    if kind_name(model) == "seq2seq" and not shifts_labels:
        raise InputError(f"A {name} does not say how its decoder reads a reply; choose a model such as T5 or BART.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    has_head = isinstance(head, torch.nn.Linear) or (head is None and kind_name(model) not in LANGUAGE_MODELS)
    if not (isinstance(embedding, torch.nn.Embedding) and has_head):
        raise InputError(f"A {name} has no plain embeddings and linear LM head; choose another model.")
    handled = {*vocabulary_names(model), f"{pad_relative_positions(model)}.weight"}
    grown = _rebuilt(model, vocab_size=model.config.get_text_config().vocab_size + 1).state_dict()
    others = [name for name, part in model.state_dict().items() if name in grown and grown[name].shape != part.shape]
    for name, module in model.named_modules():
        # Per-layer token tables have a size of their own.
        if isinstance(module, torch.nn.Embedding) and ("embed_tokens" in name or module.padding_idx is not None):
            others.append(f"{name}.weight")
    if unknown := [name for name in others if name not in handled]:
        raise InputError(
            f"This model's {unknown[0]} depends on token ids and cannot be remapped; choose another model."
        )


def pad_relative_positions(model: PreTrainedModel) -> str | None:
    """The name of the position table, if it must follow the pad id: RoBERTa's first position is `pad id + 1`."""
    tables = (name for name, module in model.named_modules() if getattr(module, "padding_idx", None) is not None)
    return next((name for name in tables if "position" in name.rpartition(".")[2]), None)


def position_shift(model: PreTrainedModel, pad: int | None) -> int:
    """By how many rows the position table must move for the model to read the same with this pad id."""
    name = pad_relative_positions(model)
    if name is None:
        return 0
    table = model.get_submodule(name)
    old_pad: int = table.padding_idx
    if pad == old_pad:
        return 0
    if pad is None:
        raise InputError(f"This model's {name} counts from the pad id; choose a tokenizer that has a pad token.")
    probe = _rebuilt(model, pad_token_id=old_pad + 1).get_submodule(name)
    if not isinstance(table, torch.nn.Embedding) or probe.padding_idx == old_pad:
        raise InputError(
            f"This model's {name} needs the pad token at id {old_pad}, not {pad}; choose a tokenizer that has it there."
        )
    return pad - old_pad


def shifted(table: Tensor, shift: int) -> Tensor:
    """Rows before the pad id's are never read, so they can be added or dropped."""
    return torch.cat([table.new_zeros(max(shift, 0), table.shape[1]), table[max(-shift, 0) :]])


def move_pad(model: PreTrainedModel, pad: int | None) -> None:
    """Make a model in memory count its positions from this pad id."""
    name = pad_relative_positions(model)
    if name is None or not (shift := position_shift(model, pad)):
        return
    table, owner = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    table.weight = torch.nn.Parameter(shifted(table.weight.detach(), shift), table.weight.requires_grad)
    table.padding_idx = owner.padding_idx = model.config.pad_token_id = pad
    table.num_embeddings = model.config.max_position_embeddings = len(table.weight)
    positions = torch.arange(len(table.weight), device=table.weight.device)[None]
    for buffer, values in (("position_ids", positions), ("token_type_ids", torch.zeros_like(positions))):
        if hasattr(owner, buffer):
            setattr(owner, buffer, values)


def _rebuilt(model: PreTrainedModel, **changes: object) -> PreTrainedModel:
    """A skeleton of the model with these settings changed, to see what depends on them."""
    config = copy.deepcopy(model.config)
    for key, value in changes.items():
        setattr(config.get_text_config(), key, value)
    with torch.device("meta"):
        return type(model)(config)
