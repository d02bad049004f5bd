"""What a run will need, worked out from the model's config before any weights are read."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.hardware import choose_precision, gpu_memories, has_bf16_gpu
from tokengraft.pipeline.system.json_files import Json

_GB = 1e9
_LIBRARIES = 0.6 * _GB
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
# The estimate is rough, so only what exceeds the memory by this factor is refused.
_DOUBT = 1.15
_RUNS_THE_MODEL = ("fitted", "auto")


@dataclass(frozen=True)
class Machine:
    """In bytes."""

    memory: float
    gpus: tuple[float, ...]
    disk: float

    @classmethod
    def here(cls, device: str, outputs: Path) -> "Machine":
        existing = next(folder for folder in (outputs.absolute(), *outputs.absolute().parents) if folder.exists())
        return cls(_memory_limit(), gpu_memories(device), shutil.disk_usage(existing).free)


@dataclass(frozen=True)
class Need:
    """One stage's peak, in bytes."""

    host: float
    model: float
    """On the GPUs if there are any, and otherwise on the host as well."""
    disk: float
    mend: str
    processes: int = 0
    """How many processes each need that much on a GPU of their own; none if one model is spread over all GPUs."""
    gathered: float = 0
    """On the host, once: the checkpoint of a fully trained body."""


def check_resources(
    model_folder: Path,
    workflow: Workflow,
    target_rows: int,
    outputs: Path,
    stages: Collection[str] = ("init", "train", "eval"),
    machine: Machine | None = None,
    teacher_folder: Path | None = None,
    initialized: int = 1,
) -> Json:
    """The estimate in GB for those of `stages` that hold weights. Refuses a run that clearly cannot fit.

    `generated` is the writing of text to retain, and `initialized` counts the models that `init` has yet to write.
    """
    machine = machine or Machine.here(workflow.device, outputs)
    sizes = _Sizes(model_folder, workflow, target_rows, teacher_folder)
    needs = {
        "generated": sizes.generate(),
        "init": sizes.init(initialized),
        "train": sizes.train(),
        "eval": sizes.score(),
    }
    report: Json = {}
    for stage, need in needs.items():
        if stage not in stages or (stage == "train" and not workflow.train.tokens):
            continue
        if machine.gpus and need.processes > len(machine.gpus):
            raise InputError(f"train.processes is {need.processes}, but there are {len(machine.gpus)} GPUs; lower it.")
        host = (_LIBRARIES + need.host + (0 if machine.gpus else need.model)) * max(need.processes, 1) + need.gathered
        gpu = need.model if machine.gpus else 0
        report[stage] = {"host_gb": _gb(host), "gpu_gb": _gb(gpu), "disk_gb": _gb(need.disk)}
        room = min(machine.gpus[: need.processes], default=0) if need.processes else sum(machine.gpus)
        for kind, wanted, present in (("GPU memory", gpu, room), ("memory", host, machine.memory)):
            if wanted > _DOUBT * present:
                title = "Generating text to retain" if stage == "generated" else f"The {stage} stage"
                mend = "set train.body to lora" if kind == "memory" and need.gathered > host / 2 else need.mend
                raise InputError(f"{title} needs about {_gb(wanted)} GB of {kind} but has {_gb(present)} GB; {mend}.")
    disk = sum(needs[stage].disk for stage in report)
    if disk > machine.disk:
        raise InputError(
            f"The run needs about {_gb(disk)} GB of disk but {_gb(machine.disk)} GB are free; "
            "run `tokengraft gc`, or point --outputs at a larger disk."
        )
    files = listed_files(model_folder)
    return {
        "parameters": sizes.parameters,
        "host_gb": max((stage["host_gb"] for stage in report.values()), default=0),
        "gpu_gb": max((stage["gpu_gb"] for stage in report.values()), default=0),
        "disk_gb": _gb(disk),
        "download_gb": 0 if files and all(map(Path.exists, files)) else _gb(sizes.parameters * sizes.stored_width),
        "stages": report,
    }


class _Sizes:
    """A model's parts, counted in values."""

    def __init__(self, folder: Path, workflow: Workflow, target_rows: int, teacher_folder: Path | None) -> None:
        self.workflow, self.model = workflow, skeleton(folder)
        self.teacher: int = skeleton(teacher_folder).num_parameters() if teacher_folder else 0
        table, head = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        self.parameters: int = self.model.num_parameters()
        self.source = table.numel() * (1 if head is table else 2)
        self.body = self.parameters - self.source
        self.runs_model = workflow.init.method in _RUNS_THE_MODEL
        stays_tied = head is table and not (self.runs_model and workflow.unties)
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
        return Need(0, self.parameters * self.width, 0, self._mend(self.width, "give such text as corpus.retain"))

    def init(self, initialized: int) -> Need:
        disk = self.folder_bytes * initialized
        host = self.source * self.stored_width + self.target * 4
        if self.workflow.init.method not in (
            "retok",
            "mean",
            "fitted",
        ):  # the others work on an fp32 copy of the source's
            host += (self.source + self.target) * 4
        if not self.runs_model:
            return Need(host, 0, disk, "lower tokenizer.vocab_size, or set init.method to retok")
        model = self.parameters * self.width + _FITTED_MATRICES * self.in_play * 4
        return Need(host, model, disk, self._mend(self.width, "set init.method to retok"))

    def score(self) -> Need:
        exact = self.workflow.precision == "auto" and not has_bf16_gpu(self.workflow.device)
        width = 4 if exact else self.width
        model = (self.body + max(self.source, self.target)) * width
        control = self.parameters * self.stored_width if self.workflow.eval.control else 0
        return Need(0, model, control, self._mend(width, "stop before it with --until"))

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
        activations = settings.batch_size * settings.sequence_length * config.hidden_size * states * self.width
        # The last checkpoint stays until the next one is whole.
        disk = self.folder_bytes + 2 * (self.target + trained) * _BYTES_PER_CHECKPOINTED_WEIGHT
        disk += settings.reading_size * (4 * config.hidden_size + _BYTES_PER_READ_TOKEN)
        # Every process holds them whole. Self-distillation keeps the source's lowest third.
        teachers = (self.teacher + (self.source + self.body / 3 if settings.self_distillation else 0)) * self.width
        if teachers > max(activations, rows, body / shares):
            mend = "choose a smaller train.teacher" if self.teacher else "set train.self_distillation to 0"
        elif activations > max(body, rows) / shares:
            mend = "lower train.batch_size" if recomputes else "set train.gradient_checkpointing to true"
        elif rows > body:
            mend = "lower tokenizer.vocab_size"
        elif settings.body == "full":
            mend = "set train.body to lora"
        else:
            mend = self._mend(self.width, "set train.strategy to fsdp with more train.processes, or train.tokens to 0")
        return Need(
            self.target * 2 * self.stored_width + changed * _HOST_BYTES_PER_TRAINED_ROW_VALUE,
            body / shares + rows + activations + teachers,
            disk,
            mend,
            processes,
            trained * _BYTES_PER_CHECKPOINTED_WEIGHT if settings.body == "full" else 0,
        )

    @staticmethod
    def _mend(width: int, otherwise: str) -> str:
        return f"set precision to bf16, or {otherwise}" if width == 4 else otherwise


def _gb(size: float) -> float:
    return round(size / _GB, 1)


def _memory_limit() -> float:
    """The machine's memory, or its container's share."""
    limits = [psutil.virtual_memory().total]
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)
