"""The model being trained: its vocabulary tensors in fp32, around a body that may be frozen."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.rows import Rows, install_rows
from tokengraft.pipeline.config.train import TrainSettings
from tokengraft.pipeline.json_files import Json

_BODY_RATES = {"lora": 3e-4, "full": 5e-5}


class Student(nn.Module):
    def __init__(self, model: PreTrainedModel, rows: Rows, settings: TrainSettings) -> None:
        super().__init__()
        self.settings, self.model = settings, model
        self.table = nn.Parameter(rows.input.clone())
        self.head = self.table if rows.tied else nn.Parameter(rows.head.clone())
        self.bias = None if rows.bias is None else nn.Parameter(rows.bias.clone())
        self.body_parameters = _prepare_body(model, settings)

    def parameter_groups(self) -> list[Json]:
        settings = self.settings
        rows = [part for name, part in self.named_parameters() if not name.startswith("model.")]
        groups: list[Json] = [{"params": rows, "lr": settings.learning_rate, "body": False}]
        if self.body_parameters:
            rate = settings.body_learning_rate or _BODY_RATES[settings.body]
            groups.append({"params": self.body_parameters, "lr": rate, "body": True})
        return groups

    def hidden_states(self, ids: Tensor) -> Tensor:
        # Through the model's own embedding module, which may scale its rows.
        embedding = self.model.get_input_embeddings()
        embedded = torch.func.functional_call(embedding, {"weight": self.table}, (ids,))
        return self.model.base_model(inputs_embeds=embedded.to(self.model.dtype), use_cache=False).last_hidden_state

    def fold(self) -> PreTrainedModel:
        """The stock model with everything learned merged into its weights."""
        for name, module in list(self.model.named_modules()):
            if hasattr(module, "base_layer"):
                module.merge()
                self.model.set_submodule(name, module.base_layer)
        vars(self.model).pop("peft_config", None)
        table = self.table.detach()
        head = table if self.head is self.table else self.head.detach()
        install_rows(self.model, Rows(table, head, None if self.bias is None else self.bias.detach()))
        return self.model


def _prepare_body(model: PreTrainedModel, settings: TrainSettings) -> list[nn.Parameter]:
    """The body's parameters that the second phase trains."""
    model.get_input_embeddings().padding_idx = None
    if settings.body == "frozen":
        return []
    vocabulary = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    if settings.body == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        lora = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_rank, target_modules="all-linear")
        inject_adapter_in_model(lora, model)
        trained = [part for name, part in model.named_parameters() if "lora_" in name]
    else:
        trained = [part for part in model.parameters() if part not in vocabulary]
    for part in trained:
        part.data = part.data.float()
    return trained
