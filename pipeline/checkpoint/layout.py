"""Which tensors of a checkpoint depend on its vocabulary, found without loading any weights."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.errors import InputError, first_line
from tokengraft.pipeline.json_files import read_json

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Layout:
    files: dict[str, Path]
    """Where each stored tensor is."""
    input: str
    head: str
    """Its stored name, or the name it would be stored under if it were untied."""
    bias: str | None
    tied: bool
    missing_prefix: str
    """What the stored names lack, as GPT-2's lack `transformer.`."""

    def tensor(self, name: str) -> torch.Tensor:
        with safe_open(self.files[name], "pt") as stored:
            return stored.get_tensor(name)

    def rows(self) -> Rows:
        table = self.tensor(self.input).float()
        head = table if self.tied else self.tensor(self.head).float()
        return Rows(table, head, self.tensor(self.bias).float() if self.bias else None)


def read_layout(folder: Path) -> Layout:
    model = skeleton(folder)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    files, shapes = _stored_tensors(folder)

    def stored_name(name: str, shape: torch.Size, taken: str = "") -> str | None:
        """Names on disk may differ from those in memory: in their prefix, or for GPT-NeoX's head wholly."""
        fitting = [other for other in shapes if shapes[other] == list(shape) and other != taken]
        endings = (name, ".".join(name.split(".")[-2:]), *(["embed_out.weight"] if taken else []))
        return next((other for ending in endings for other in fitting if f".{other}".endswith(f".{ending}")), None)

    tied = head.weight is embedding.weight
    input_name, head_name = f"{names[embedding]}.weight", f"{names[head]}.weight"
    stored_input = stored_name(input_name, embedding.weight.shape)
    stored_head = stored_name(head_name, head.weight.shape, taken=stored_input or "?")
    if tied and stored_input is None:  # some tools keep the head's copy of a tied pair
        stored_input, stored_head = stored_head, None
    bias = None if head.bias is None else stored_name(f"{names[head]}.bias", head.bias.shape)
    if stored_input is None or (stored_head is None and not tied) or (bias is None) != (head.bias is None):
        raise InputError(
            f"The weights in {folder} lack an embedding or head of shape {tuple(embedding.weight.shape)}; "
            "use a whole, unquantized checkpoint that matches its config.json."
        )
    prefix = f"{model.base_model_prefix}."
    missing_prefix = prefix if input_name == prefix + stored_input else ""
    return Layout(files, stored_input, stored_head or head_name, bias, tied, missing_prefix)


def skeleton(folder: Path) -> PreTrainedModel:
    """The architecture, with no memory behind its weights."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (ValueError, OSError, KeyError) as error:
        raise InputError(
            f"transformers has no causal language model for {folder} ({first_line(error)}); choose another model."
        ) from error


def check_supported(model: PreTrainedModel) -> None:
    """Refuse a model in which anything but the embedding and the head depends on token ids."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    config = copy.deepcopy(model.config)
    config.get_text_config().vocab_size += 1
    with torch.device("meta"):
        grown = type(model)(config).state_dict()
    handled = {name for name, module in model.named_modules() if module in (embedding, head)}
    others = [
        name for name, tensor in model.state_dict().items() if name in grown and grown[name].shape != tensor.shape
    ]
    for name, module in model.named_modules():
        # Per-layer token tables have a size of their own; RoBERTa counts positions from the pad id.
        if isinstance(module, torch.nn.Embedding) and ("embed_tokens" in name or module.padding_idx is not None):
            others.append(f"{name}.weight")
    for name in others:
        if name.rpartition(".")[0] not in handled:
            raise InputError(f"This model's {name} depends on token ids and cannot be remapped; choose another model.")


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    # Of a donor, only the shards with vocabulary tensors are downloaded.
    return [shard for shard in shards if shard.exists()]


def _stored_tensors(folder: Path) -> tuple[dict[str, Path], dict[str, list[int]]]:
    files, shapes = {}, {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118 (not a dict)
                    files[name], shapes[name] = path, stored.get_slice(name).get_shape()
        except Exception as error:  # safetensors' own error class is not public
            raise InputError(f"{path} is damaged ({first_line(error)}); download or copy it again.") from error
    return files, shapes
