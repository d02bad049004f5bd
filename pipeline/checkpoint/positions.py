"""RoBERTa and its kin give a text's first token the position `pad id + 1`, so their table must follow the pad id."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import pad_relative_positions, rebuilt
from tokengraft.pipeline.system.errors import InputError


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
    probe = rebuilt(model, pad_token_id=old_pad + 1).get_submodule(name)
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
