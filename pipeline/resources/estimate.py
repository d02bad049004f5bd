"""The memory, disk and time that each stage takes, and what the machine has."""

import shutil
import time
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import kind_name
from tokengraft.pipeline.config.stages import READ_PER_TRAINED, TrainSettings
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, ModelCost, is_served_tied
from tokengraft.pipeline.init.fitted.probe import held_out_tokens
from tokengraft.pipeline.model.blocks import activation_values
from tokengraft.pipeline.model.generation import cached_values_per_token
from tokengraft.pipeline.model.lm_head import positions_per_block
from tokengraft.pipeline.model.loading import context_limit, linear
from tokengraft.pipeline.resources.budget import SOURCE_TOKENS_PER_TOKEN, launch_seconds, multiply_adds
from tokengraft.pipeline.system.hardware import choose_precision, gpu_memories, has_bf16_gpu
from tokengraft.pipeline.system.memory import memory_limit
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.tokenizer.modes import FORECAST_MB
from tokengraft.pipeline.train.spec import DISTILLING, FITTING_HEAD, PASSES, SOFTMAX_TOKENS, TRAINING
from tokengraft.pipeline.train.student import LOGITS_PER_BLOCK

# From default runs of models with 50,000 to 250,000 tokens; `benchmarks/scale.py` compares them with real peaks.
_LIBRARIES = 1.05e9
_BYTES_PER_TOKEN = 900
_BYTES_PER_TEXT_BYTE = 8
_FITTING = 0.5e9
# For each token and dimension, in fp32: two residuals with their gradients and Adam's moments, the maps' features,
# and the head with its gradient.
_BYTES_PER_TRAINED_ROW_VALUE = 66
# The features as they are made, the best weights and a checkpoint.
_HOST_BYTES_PER_TRAINED_ROW_VALUE = 48
_FITTED_MATRICES, _FITTED_STATES = 10, 6
_BYTES_PER_TRAINED_WEIGHT = 16
_BYTES_PER_CHECKPOINTED_WEIGHT = 16
_COPIES_OF_LOGITS = 2.5
_MAPPED_ROWS = 6
"""The shared maps read about so many rows of each token."""
_GENERATED_AT_ONCE = 64 * 128
_RUNS_THE_MODEL = ("fitted", "auto")


@dataclass(frozen=True)
class Machine:
    """In bytes."""

    memory: float
    gpus: tuple[float, ...]
    disk: float
    speed: float = 0
    """Multiply-adds a second on one device; 0 if that was not measured."""

    @classmethod
    def here(cls, device: str, outputs: Path, speed: float = 0) -> "Machine":
        existing = next(folder for folder in (outputs.absolute(), *outputs.absolute().parents) if folder.exists())
        return cls(memory_limit(), gpu_memories(device), shutil.disk_usage(existing).free, speed)


@dataclass(frozen=True)
class Footprint:
    """One stage's peak, in bytes."""

    host: float
    model: float
    """On the GPUs if there are any, and otherwise on the host as well."""
    disk: float
    processes: int = 0
    """How many processes each need that much on a GPU of their own; none if one model is spread over all GPUs."""
    spare: float = 0
    """The part of `model` that it does without, by smaller batches, where there is no room."""

    def on_host(self, machine: Machine) -> float:
        processes = max(self.processes, 1)
        if machine.gpus:
            return self.host * processes
        return _within((self.host + self.model) * processes, self.spare * processes, machine.memory)

    def on_gpu(self, machine: Machine) -> float:
        return _within(self.model, self.spare, self.gpu_room(machine)) if machine.gpus else 0

    def gpu_room(self, machine: Machine) -> float:
        return min(machine.gpus[: self.processes], default=0) if self.processes else sum(machine.gpus)


def _within(wanted: float, spare: float, room: float) -> float:
    return max(wanted - spare, min(wanted, room))


class Sizes:
    """A model's parts, counted in values."""

    def __init__(
        self,
        model: PreTrainedModel,
        workflow: Workflow,
        target_rows: int,
        teacher: int,
        text_bytes: float,
        on_gpu: bool,
    ) -> None:
        self.workflow, self.model, self.teacher, self.text_bytes, self.on_gpu = (
            workflow,
            model,
            teacher,
            text_bytes,
            on_gpu,
        )
        table = model.get_input_embeddings().weight
        head = getattr(model.get_output_embeddings(), "weight", table)
        (self.source_rows, self.row), self.target_rows = table.shape, target_rows
        self.blocks: int = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        self.is_task = kind_name(model) not in LANGUAGE_MODELS
        self.parameters: int = self.model.num_parameters()
        self.source = table.numel() * (1 if head is table else 2)
        self.backbone = self.parameters - self.source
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
        counted = min(text_bytes, workflow.align.sample_mb * 1e6)
        self.resident = _LIBRARIES + _BYTES_PER_TOKEN * (len(table) + target_rows) + _BYTES_PER_TEXT_BYTE * counted
        self.folder_bytes = (self.backbone + self.target) * self.stored_width

    def _logits(self, rows: int) -> float:
        return 0 if self.is_task else _COPIES_OF_LOGITS * 4 * rows * positions_per_block(rows)

    def _mapped(self, values: float, width: int) -> float:
        """A model's files are its weights on a CPU, unless they must be converted. Then both are held for a while."""
        return 0 if self.on_gpu or width == self.stored_width else values * self.stored_width

    def _running(self, values: float, width: int, rows: int, working: float = 0) -> float:
        return values * width + max(self._mapped(values, width), self._logits(rows) + working)

    def generate(self) -> Footprint:
        cache = _GENERATED_AT_ONCE * cached_values_per_token(self.model.config) * self.width
        return Footprint(
            self.resident, self._running(self.parameters, self.width, self.source_rows, cache), 0, spare=cache
        )

    def init(self, initialized: int) -> Footprint:
        disk, stored = self.folder_bytes * initialized, self.source * self.stored_width
        surgery = stored + self.target * 4
        # The others work on an fp32 copy of the source's.
        if self.workflow.init.method not in ("retok", "mean", "fitted", "hypernetwork"):
            surgery += (self.source + self.target) * 4
        is_fitted = self.runs_model and self.workflow.tokenizer.mode != "prune"
        if not is_fitted:
            return Footprint(self.resident + surgery, 0, disk)
        states = _FITTED_STATES * held_out_tokens(self.row) * self.row
        fitting = self._running(self.parameters, self.width, 1, 4 * (_FITTED_MATRICES * self.in_play + states))
        # The model is gone before the rows are put together.
        beside = max(_FITTING, surgery - (0 if self.on_gpu else fitting))
        return Footprint(self.resident + beside, fitting, disk)

    def score(self) -> Footprint:
        exact = self.workflow.precision == "auto" and not has_bf16_gpu(self.workflow.device)
        values, rows = self.backbone + max(self.source, self.target), max(self.source_rows, self.target_rows)
        control = self.parameters * self.stored_width if self.workflow.eval.control else 0
        return Footprint(self.resident, self._running(values, 4 if exact else self.width, rows), control)

    def train(self) -> Footprint:
        settings, processes = self.workflow.training(kind_name(self.model) == "causal"), self.workflow.train.processes
        shares = processes if settings.strategy == "fsdp" else 1
        linears = [module for module in self.model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        adapters = settings.lora_rank * sum(module.in_features + module.out_features for module in linears)
        share = min(1, len(settings.blocks) / self.blocks) if settings.blocks else 1
        trained = share * {"frozen": 0, "lora": adapters, "full": self.backbone}[settings.body]
        frozen = (self.backbone - trained) * 4 if settings.body == "full" else self.backbone * self.width
        backbone = trained * _BYTES_PER_TRAINED_WEIGHT + frozen
        # The best weights so far stay beside their shards, and otherwise on the host.
        best_here, best_on_host = (4 * trained / shares, 0.0) if shares > 1 else (0, 4 * trained)
        changed = {"all": self.matrix, "new": self.added, "auto": self.in_play}[settings.rows]
        maps = _MAPPED_ROWS * self.row**2
        rows = changed * _BYTES_PER_TRAINED_ROW_VALUE + self.target * self.width + maps * _BYTES_PER_TRAINED_WEIGHT
        length, windows = min(settings.sequence_length, context_limit(self.model)), -(-settings.batch_size // processes)
        window = length * activation_values(self.model.config, settings) * self.width
        widest = max(self.target_rows, self.source_rows if settings.reading_size else 0)
        logits = min(windows * length * widest, LOGITS_PER_BLOCK * (8 if self.on_gpu else 1))
        working = windows * window + (0 if self.is_task else 4 * 4 * logits)
        # The last checkpoint stays until the next one is whole.
        disk = self.folder_bytes + 2 * (2 * changed + maps + trained) * _BYTES_PER_CHECKPOINTED_WEIGHT
        disk += settings.reading_size * 6 * self.row  # three hidden states, in 16 bits
        # Every process holds them whole. The source shares the student's blocks while they are its own.
        outlasts_cache = 0 < settings.reading_size < READ_PER_TRAINED * settings.tokens
        is_live = outlasts_cache or settings.self_distillation or self.workflow.tokenizer.read_only
        is_copied = self.is_task or (is_live and (settings.body == "full" or settings.origin))
        teachers = (self.teacher + (self.parameters if is_copied else 0) + self.source_rows * self.row) * self.width
        host = self.resident + changed * _HOST_BYTES_PER_TRAINED_ROW_VALUE + best_on_host
        return Footprint(
            host, backbone / shares + best_here + rows + working + teachers, disk, processes, (windows - 1) * window
        )


_REPEATS = 8
# Counting and merging text takes one core, whatever the model. From default runs, as are the tokens below.
_SECONDS_PER_MB = {"corpus": 0.2, "forecast": 3.0, "tokenizer": 3.0, "signal": 0.3, "tokens": 0.5, "init": 1.0}
_SHARE_OF_MATMUL_RATE = 0.7


@cache
def multiply_adds_per_second(runtime: Runtime) -> float:
    is_cuda = runtime.device.type == "cuda"
    # A CPU's bf16 units speed up large products far more than they do a run.
    tokens, width, dtype = (2048, 2048, runtime.dtype) if is_cuda else (256, 768, torch.float32)
    states, weight = (torch.ones(size, width, device=runtime.device, dtype=dtype) for size in (tokens, 4 * width))

    def timed() -> float:
        began = time.perf_counter()
        float(linear(states, weight)[0, 0])  # reading a value waits for the device
        return time.perf_counter() - began

    # A GPU gets small batches, and spends most of its time on other things than such products.
    return tokens * 4 * width**2 / min(timed() for _ in range(_REPEATS)) / (3 if is_cuda else 1)


def run_seconds(steps: Iterable[str], sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    """`steps` are their names."""
    return sum(_step_seconds(name, sizes, machine, is_chat) for name in steps)


def tokens_within(
    seconds: float,
    steps: Sequence[str],
    model: PreTrainedModel,
    workflow: Workflow,
    rows: int,
    teacher: int,
    machine: Machine,
) -> int:
    """The budget with which these steps take so long: at least a window, and one of four round numbers a doubling."""

    def taken(tokens: int) -> float:
        sizes = Sizes(model, workflow.with_tokens(tokens), rows, teacher, 0, bool(machine.gpus))
        return run_seconds(steps, sizes, machine, "replies" in steps)

    budgets = [quarters << shift for shift in range(40) for quarters in range(4, 8)]
    return max(workflow.train.sequence_length, budgets[max(0, bisect(budgets, seconds, key=taken) - 1)])


def _step_seconds(name: str, sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    workflow, (kind, _, which) = sizes.workflow, name.partition(":")
    cost = ModelCost(sizes.backbone, 0 if sizes.is_task else sizes.row)
    if kind in ("train", "probe"):
        settings = (
            workflow.train if kind == "train" else TrainSettings(tokens=workflow.init.probe_tokens, read_tokens=0)
        )
        work = _training_work(settings, sizes, cost)
    elif kind == "reading":  # where the source turns out not to teach, it reads only a trial
        read, budget = workflow.train.reading_size, SOURCE_TOKENS_PER_TOKEN * workflow.train.tokens
        work = cost.prefill() * (min(read, budget) * 2 / 3 + read / 3) * (1 if _is_taught(sizes) else 0.5)
    else:
        is_source = which in ("source", "control") or kind in ("generated", "surprisal", "replies")
        work = _tokens_read(kind, sizes, is_chat) * cost.decode(sizes.source_rows if is_source else sizes.target_rows)
    spread = len(machine.gpus) if kind in ("surprisal", "init", "reading", "score") else 1
    devices = workflow.train.processes if kind == "train" and machine.gpus else max(1, spread)
    most_mb = {"corpus": float("inf"), "forecast": FORECAST_MB}.get(kind, workflow.tokenizer.sample_mb)
    is_learned = not (kind == "tokenizer" and workflow.tokenizer.mode == "adopt")
    text = _SECONDS_PER_MB.get(kind, 0) * min(most_mb, sizes.text_bytes / 1e6) * is_learned
    seconds = work / (_SHARE_OF_MATMUL_RATE * machine.speed * devices)
    if kind == "train" and machine.gpus:
        seconds = max(seconds, workflow.train.tokens * launch_seconds(sizes.blocks, workflow.train))
    return seconds + text + _decoding_seconds(kind, sizes, machine, is_chat)


def _is_taught(sizes: Sizes) -> bool:
    return sizes.workflow.tokenizer.mode == "extend" or sizes.workflow.train.read_tokens is not None


def _training_work(settings: TrainSettings, sizes: Sizes, cost: ModelCost) -> float:
    """The phases' own passes, and then those of the teachers that are not cached."""
    extends, read_only = sizes.workflow.tokenizer.mode == "extend", sizes.workflow.tokenizer.read_only
    cached = settings.reading_size / SOURCE_TOKENS_PER_TOKEN if _is_taught(sizes) and not sizes.is_task else 0
    tokens = {DISTILLING: cached, FITTING_HEAD: min(cached, settings.tokens) * extends, TRAINING: settings.tokens}
    logits = min(sizes.target_rows, sizes.in_play // sizes.row + SOFTMAX_TOKENS)
    work = sum(count * multiply_adds(PASSES[phase], cost, logits) for phase, count in tokens.items())
    live = settings.tokens if read_only or sizes.is_task else max(0, settings.tokens - cached) * bool(cached)
    # A trained backbone's weights need a gradient too.
    passes = SOURCE_TOKENS_PER_TOKEN * live + settings.tokens * (settings.body == "full")
    return work + passes * cost.prefill() + sizes.teacher * settings.tokens


def _tokens_read(kind: str, sizes: Sizes, is_chat: bool) -> float:
    """A step's work, as the tokens that forward passes would read in its time."""
    workflow = sizes.workflow
    work = {
        "generated": (3 if is_chat else 1.7) * workflow.generated_tokens,
        "translated": 2 * (workflow.corpus.generated_tokens or 16384),
        "surprisal": workflow.tokenizer.priced_tokens,
        "init": 3 * held_out_tokens(sizes.row) * (sizes.runs_model and workflow.tokenizer.mode != "prune"),
        "replies": 0.5 * min(workflow.train.tokens, 1 << 20),
        "validation": 7000,
        "score": 800 * (100 if workflow.eval.passages == "all" else workflow.eval.passages),
        "generation": (1700 if is_chat else 600) * workflow.eval.prompts,
    }
    return work.get(kind, 0)


def _decoding_seconds(kind: str, sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    """On a GPU a decoded token takes about a millisecond for each block, however large the batch."""
    passes = {"generated": 300, "replies": 300, "score": 150, "generation": 600 if is_chat else 300}.get(kind, 0)
    return passes * sizes.blocks * 1e-3 if machine.gpus and not sizes.is_task else 0
