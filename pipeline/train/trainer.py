"""Setting a training run up, and taking its steps."""

import logging
import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import write_trained
from tokengraft.pipeline.model.blocks import activation_values
from tokengraft.pipeline.model.loading import load_model, use_fast_matmul
from tokengraft.pipeline.system.files import Json, write_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train import body
from tokengraft.pipeline.train.checkpoints import History
from tokengraft.pipeline.train.ranks import Ranks, whole
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import LOSSES, TrainingSpec
from tokengraft.pipeline.train.validation import Loss
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import check_same_vocabulary

log = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.7


class Trainer(ABC):
    """What training any kind of model has in common. A subclass sets the attributes below, and then calls `_begin`."""

    student: Any
    """A module with a `model` and its row `changes`."""
    schedule: Schedule
    start_loss: Loss
    validation_size: int
    """In tokens."""

    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        self.spec, self.settings, self.ranks, self.folder = spec, spec.settings, ranks, spec.earlier or spec.start
        self.pairing = spec.pairing()
        if spec.earlier:
            check_same_vocabulary(self.pairing.target, load_vocabulary(spec.earlier), "train.from")
        set_seed(spec.seed)
        self.start = read_layout(self.folder).stored_rows()
        self.stored_dtype = self.start.input.dtype
        self.model = self._load()
        self.trained = {f"body.{name}": part for name, part in body.trained_parameters(self.model).items()}
        self.body_parameters = list(self.trained.values())

    def _begin(self) -> None:
        self.trained |= dict(self.student.changes.named_parameters("rows"))
        self.replicated, self.optimizer = self.ranks.replicate(self.student), self._optimizer()
        self.at_once = self._windows_that_fit()

    def _windows_that_fit(self) -> int:
        """In one pass, over all ranks. A larger batch is read in parts, whose gradients add up to the same."""
        runtime, ranks, settings = self.ranks.runtime, self.ranks, self.settings
        each = activation_values(self.model.config, settings.gradient_checkpointing) * runtime.dtype.itemsize
        free = runtime.free_memory() / (ranks.count if runtime.device.type == "cpu" else 1)
        # Gradients, Adam's two moments and the best weights are yet to come.
        free -= 4 * sum(part.nbytes // (ranks.count if ranks.shards else 1) for part in self.trained.values())
        fitting = int(ranks.least(max(1, _SHARE_OF_FREE_MEMORY * free / (each * self.schedule.length)))) * ranks.count
        if fitting < min(settings.batch_size, self.schedule.windows):
            log.info("Batches are read %d windows at a time, to fit the free memory.", fitting)
        return fitting

    @abstractmethod
    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        """Of these windows: what to minimize, and the sums that make a `Loss`."""

    @abstractmethod
    def validate(self) -> Loss: ...

    def report(self) -> Json:
        return {}

    def warm_start_cost(self) -> float:
        """As the tokens that training would take in its time."""
        return 0

    def warm_start(self) -> None:  # noqa: B027
        """Work before the first step."""

    def write(self, history: History) -> None:
        """The trained model and its loss log. Every rank calls this."""
        spec, is_first = self.spec, self.ranks.is_first
        if spec.keep_model:
            changed = body.changed_weights(self.model, self.settings.body, is_first, self.stored_dtype)
            if is_first:
                rows = read_layout(self.folder).stored_rows()  # mapped, so only the pages that change are copied
                self.student.changes.fold_into(rows)
                write_trained(self.folder, rows, spec.out, changed, add=self.settings.body == "lora")
        if is_first:
            losses = {
                "steps_in_all": spec.earlier_steps() + history.step,
                "tokens_in_all": spec.earlier_tokens() + self.schedule.windows * self.schedule.length,
                "tokens_per_step": self.schedule.windows_per_step * self.schedule.length,
                "training": history.losses,
                f"training_{self.start_loss.measure}": history.bits_per_byte,
                "validation": history.validation,
            }
            write_json(spec.out / LOSSES, losses)

    def _load(self) -> PreTrainedModel:
        runtime = self.ranks.runtime
        dtype = torch.float32 if self.settings.body == "full" else runtime.dtype
        # In its stored dtype a model is only a map of its files. So no rank ever holds more than a block of it whole.
        loaded = Runtime(torch.device("cpu"), self.stored_dtype if self.ranks.shards else dtype)
        model = load_model(self.folder, loaded if self.ranks.shards else Runtime(runtime.device, dtype), spread=False)
        body.prepare_body(model, self.settings)
        cast = partial(body.cast_weights, stored=loaded.dtype, dtype=dtype)
        if self.ranks.shards:
            self.ranks.shard(model, cast)
            use_fast_matmul(model)
        else:
            cast(model)
        return model.to(runtime.device)

    def _groups(self) -> list[Json]:
        return self.student.changes.parameter_groups(self.settings.learning_rate)

    def _optimizer(self) -> torch.optim.Optimizer:
        groups = self._groups()
        peak = self.settings.body_learning_rate or body.RATES.get(self.settings.body)
        # Sharded weights cannot share a group with whole ones.
        for kind in dict.fromkeys(map(type, self.body_parameters)):
            alike = [part for part in self.body_parameters if type(part) is kind]
            groups.append({"params": alike, "peak": peak, "body": True})
        return torch.optim.Adam(groups, betas=(0.9, 0.95), fused=not self.ranks.shards)

    def step(self, step: int) -> Loss:
        has_joined = step >= self.schedule.body_start
        for part in self.body_parameters if self.ranks.count == 1 else ():  # DDP and FSDP fix what has gradients
            part.requires_grad_(has_joined)
        totals = np.zeros(3)
        for numbers in self.schedule.batches(step):
            for first in range(0, len(numbers), self.at_once):
                totals += self._backward(numbers[first : first + self.at_once])
        loss = type(self.start_loss)(*self.ranks.sum(*totals.tolist()))
        trained = list(self.trained.values())
        self.ranks.average_unsharded_gradients(trained)
        for part in () if has_joined else self.body_parameters:
            part.grad = None
        self._scale_gradients([part.grad for part in trained if part.grad is not None], loss, step)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.schedule.rate_factor(step, group["body"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def _backward(self, numbers: range) -> tuple[float, int, int]:
        """A rank with no window of its own reads one anyway, at no weight, to stay in step with the others."""
        own = numbers[self.ranks.index :: self.ranks.count]
        loss, sums = self._losses(own or numbers[:1])
        self.ranks.accelerator.backward(loss * bool(own))
        return sums if own else (0.0, 0, 0)

    def _scale_gradients(self, gradients: list[Tensor], loss: Loss, step: int) -> None:
        """From the ranks' mean of sums to a clipped mean over tokens."""
        scale = self.ranks.count / loss.tokens
        norm = scale * float(torch.stack([whole(gradient.norm()) for gradient in gradients]).norm())
        if not math.isfinite(loss.nats + norm):
            raise FloatingPointError(
                f"The loss is not finite at step {step}; lower train.learning_rate, or set precision to fp32."
            )
        if self.settings.clip and norm > self.settings.clip:
            scale *= self.settings.clip / norm
        for gradient in gradients:
            gradient.mul_(scale)
        for group in self.optimizer.param_groups:
            if group.get("damping"):
                group["eps"] = group["damping"] * scale / self.ranks.count
