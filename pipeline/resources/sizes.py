"""The memory and disk that each stage takes."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import kind_name
from tokengraft.pipeline.checkpoint.tying import is_served_tied
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.resources.machine import Machine
from tokengraft.pipeline.system.hardware import choose_precision, has_bf16_gpu

_LIBRARIES = 0.6e9
# For each token and dimension, in fp32: two residuals with their gradients and Adam's moments, the maps' features,
# and the head with its gradient.
_BYTES_PER_TRAINED_ROW_VALUE = 66
# The features as they are made, the best weights and a checkpoint.
_HOST_BYTES_PER_TRAINED_ROW_VALUE = 48
_FITTED_MATRICES = 10
# Beside two states in 16 bits.
_BYTES_PER_READ_TOKEN = 800
_BYTES_PER_TRAINED_WEIGHT = 16
_BYTES_PER_CHECKPOINTED_WEIGHT = 16
# What a layer keeps for its backward pass, in hidden states per token.
_STATES_PER_LAYER = 17
_RUNS_THE_MODEL = ("fitted", "auto")


@dataclass(frozen=True)
class Need:
    """One stage's peak, in bytes."""

    host: float
    model: float
    """On the GPUs if there are any, and otherwise on the host as well."""
    disk: float
    processes: int = 0
    """How many processes each need that much on a GPU of their own; none if one model is spread over all GPUs."""
    gathered: float = 0
    """On the host, once: the checkpoint of a fully trained body."""

    def on_host(self, machine: Machine) -> float:
        return (_LIBRARIES + self.host + (0 if machine.gpus else self.model)) * max(self.processes, 1) + self.gathered

    def on_gpu(self, machine: Machine) -> float:
        return self.model if machine.gpus else 0


class Sizes:
    """A model's parts, counted in values."""

    def __init__(self, model: PreTrainedModel, workflow: Workflow, target_rows: int, teacher: int) -> None:
        self.workflow, self.model, self.teacher = workflow, model, teacher
        table = model.get_input_embeddings().weight
        head = getattr(model.get_output_embeddings(), "weight", table)
        self.is_task = kind_name(model) not in LANGUAGE_MODELS
        self.parameters: int = self.model.num_parameters()
        self.source = table.numel() * (1 if head is table else 2)
        self.body = self.parameters - self.source
        self.runs_model = workflow.init.method in _RUNS_THE_MODEL
        unties = self.runs_model and workflow.unties and not is_served_tied(model.config.to_dict())
        stays_tied = head is table and (self.is_task or not unties)
        self.matrix = target_rows * table.shape[1]
        self.added = max(0, self.matrix - table.numel())
        # An extension also changes the head rows of its pieces, which are about as many as its new tokens.
        self.in_play = min(self.matrix, 2 * self.added) if workflow.tokenizer.mode == "extend" else self.matrix
        self.target = self.matrix * (1 if stays_tied else 2)
        self.stored_width = table.dtype.itemsize
        fastest = choose_precision(workflow.device, table.dtype == torch.bfloat16)
        precision = fastest if workflow.precision == "auto" else workflow.precision
        self.width = 2 if precision == "bf16" else 4
        self.folder_bytes = (self.body + self.target) * self.stored_width

    def generate(self) -> Need:
        return Need(0, self.parameters * self.width, 0)

    def init(self, initialized: int) -> Need:
        disk = self.folder_bytes * initialized
        host = self.source * self.stored_width + self.target * 4
        # The others work on an fp32 copy of the source's.
        if self.workflow.init.method not in ("retok", "mean", "fitted"):
            host += (self.source + self.target) * 4
        if not self.runs_model:
            return Need(host, 0, disk)
        model = self.parameters * self.width + _FITTED_MATRICES * self.in_play * 4
        return Need(host, model, disk)

    def score(self) -> Need:
        exact = self.workflow.precision == "auto" and not has_bf16_gpu(self.workflow.device)
        width = 4 if exact else self.width
        model = (self.body + max(self.source, self.target)) * width
        control = self.parameters * self.stored_width if self.workflow.eval.control else 0
        return Need(0, model, control)

    def train(self) -> Need:
        settings, config = self.workflow.train, self.model.config.get_text_config()
        processes = settings.processes
        shares = processes if settings.strategy == "fsdp" else 1
        recomputes = settings.gradient_checkpointing
        linears = [module for module in self.model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        adapters = settings.lora_rank * sum(module.in_features + module.out_features for module in linears)
        trained = {"frozen": 0, "lora": adapters, "full": self.body}[settings.body]
        body = trained * _BYTES_PER_TRAINED_WEIGHT + (0 if settings.body == "full" else self.body * self.width)
        changed = {"all": self.matrix, "new": self.added, "auto": self.in_play}[settings.rows]
        rows = changed * _BYTES_PER_TRAINED_ROW_VALUE + (self.matrix - changed) * 8
        layers = getattr(config, "num_hidden_layers", 1)
        states = layers + _STATES_PER_LAYER if recomputes else layers * _STATES_PER_LAYER
        length = min(settings.sequence_length, context_limit(self.model))
        activations = settings.batch_size * length * config.hidden_size * states * self.width
        # The last checkpoint stays until the next one is whole.
        disk = self.folder_bytes + 2 * (self.target + trained) * _BYTES_PER_CHECKPOINTED_WEIGHT
        disk += settings.reading_size * (4 * config.hidden_size + _BYTES_PER_READ_TOKEN)
        # Every process holds them whole. Self-distillation keeps the source's lowest third.
        teachers = (self.teacher + (self.source + self.body / 3 if settings.self_distillation else 0)) * self.width
        teachers += self.parameters * self.width if self.is_task else 0
        return Need(
            self.target * 2 * self.stored_width + changed * _HOST_BYTES_PER_TRAINED_ROW_VALUE,
            body / shares + rows + activations + teachers,
            disk,
            processes,
            trained * _BYTES_PER_CHECKPOINTED_WEIGHT if settings.body == "full" else 0,
        )
