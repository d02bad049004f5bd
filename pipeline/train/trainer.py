"""Setting a training run up, and taking its steps."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train import body
from tokengraft.pipeline.train.ranks import Ranks, whole
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.validation import Loss
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.same import check_same_vocabulary


class Trainer(ABC):
    """What training any kind of model has in common. A subclass sets the attributes below, and then calls `_begin`."""

    student: Any
    """A module with a `model` and its row `changes`."""
    schedule: Schedule
    start_loss: Loss
    validation_size: int
    """In tokens."""

    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        self.settings, self.ranks, self.folder = spec.settings, ranks, spec.earlier or spec.start
        self.pairing = spec.pairing()
        if spec.earlier:
            check_same_vocabulary(self.pairing.target, load_vocabulary(spec.earlier), "train.from")
        set_seed(spec.seed)
        self.model, self.start = self._load(), read_layout(self.folder).stored_rows()
        self.trained = {f"body.{name}": part for name, part in body.trained_parameters(self.model).items()}
        self.body_parameters = list(self.trained.values())

    def _begin(self) -> None:
        self.trained |= dict(self.student.changes.named_parameters("rows"))
        self.replicated, self.optimizer = self.ranks.replicate(self.student), self._optimizer()

    @abstractmethod
    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        """Of these windows: what to minimize, and the sums that make a `Loss`."""

    @abstractmethod
    def validate(self) -> Loss: ...

    @abstractmethod
    def report(self) -> Json: ...

    @abstractmethod
    def warm_start(self) -> None:
        """Work before the first step."""

    def _load(self) -> PreTrainedModel:
        runtime = self.ranks.runtime
        # A model that is to be sharded waits on the CPU, since it may not fit one device.
        waiting = torch.device("cpu") if self.ranks.shards else runtime.device
        dtype = torch.float32 if self.settings.body == "full" else runtime.dtype
        model = load_model(self.folder, Runtime(waiting, dtype), spread=False)
        body.prepare_body(model, self.settings)
        if self.ranks.shards:
            self.ranks.shard(blocks_of(model))
        return model.to(runtime.device)

    def _optimizer(self) -> torch.optim.Optimizer:
        groups = self.student.changes.parameter_groups(self.settings.learning_rate)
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
            totals += self._backward(numbers)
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
