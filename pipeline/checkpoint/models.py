"""Whole models in memory."""

import shutil
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary


def load_model(folder: Path, runtime: Runtime) -> PreTrainedModel:
    """Frozen, in evaluation mode, on the runtime's device and in its dtype."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=runtime.dtype, use_safetensors=True, trust_remote_code=False
    )
    return model.to(runtime.device).eval().requires_grad_(False)


def save_model(model: PreTrainedModel, like: Path, out: Path) -> None:
    """The model's weights with the dtype, configs and tokenizer of the folder it was loaded from."""
    layout = read_layout(like)
    model.to(layout.tensor(layout.input).dtype).save_pretrained(out)
    # transformers 5 writes configs that transformers 4 misreads.
    for name in ("config.json", "generation_config.json"):
        if (like / name).exists():
            shutil.copyfile(like / name, out / name)
    save_vocabulary(load_vocabulary(like), out)


def context_limit(model: PreTrainedModel) -> int:
    """The most tokens that the model reads at once."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or torch.iinfo(torch.int32).max
