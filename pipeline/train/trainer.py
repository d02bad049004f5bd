"""Setting a training run up, and taking its steps."""

import math

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.model.loading import context_limit, load_model
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train import body
from tokengraft.pipeline.train.features import describe_trained_rows
from tokengraft.pipeline.train.objectives import OBJECTIVES
from tokengraft.pipeline.train.ranks import Ranks, whole
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Student
from tokengraft.pipeline.train.validation import Loss, validate, validation_tokens
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.same import check_same_vocabulary


class Trainer:
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        self.settings, self.ranks, self.folder = spec.settings, ranks, spec.earlier or spec.start
        pairing, files = spec.pairing(), TokenFiles.open(spec.tokens)
        if spec.earlier:
            check_same_vocabulary(pairing.target, load_vocabulary(spec.earlier), "train.from")
        set_seed(spec.seed)
        batch_size = self.settings.batch_size // ranks.count
        self.student = student = Student(self._load(), pairing.target, ranks.runtime, batch_size)
        self.trained = {f"body.{name}": part for name, part in body.trained_parameters(student.model).items()}
        self.body_parameters = list(self.trained.values())

        longest = student.kind.longest_window(student.model)
        if spec.teacher:
            longest = min(longest, context_limit(skeleton(spec.teacher)))
        self.windows = spec.windows(files, pairing.target, longest)
        self.schedule = Schedule(self.settings, self.windows.length)
        self.start = read_layout(self.folder).stored_rows()
        wanted = validation_tokens(self.settings.tokens, self.start.head.shape[1])
        self.validation = self.windows.validation(wanted * student.kind.text_factor)

        features = describe_trained_rows(spec, pairing, self.start, files)
        hidden, labels = student.states(self.validation)
        if not hidden.isfinite().all():
            raise FloatingPointError("The model's states are not finite; check its weights, or set precision to fp32.")
        student.learn(RowChanges(self.start, *features, hidden.cpu(), ranks.runtime.dtype))
        student.objectives = [one for make in OBJECTIVES if (one := make(spec, pairing, student))]
        self.trained |= dict(student.changes.named_parameters("rows"))
        self.replicated, self.optimizer = ranks.replicate(student), self._optimizer()
        with torch.no_grad():
            plain = Loss(float(student.head_loss(hidden, labels)[0]), len(labels), student.bytes_in(labels))
        self.start_loss = self.validate() if any(one.judges for one in student.objectives) else plain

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

    def warm_start(self) -> None:
        for objective in self.student.objectives:
            objective.warm_start()
        self.ranks.agree(list(self.student.changes.parameters()))

    def validate(self) -> Loss:
        return validate(self.student, self.validation, self.ranks)

    def step(self, step: int) -> Loss:
        has_joined = step >= self.schedule.body_start
        for part in self.body_parameters if self.ranks.count == 1 else ():  # DDP and FSDP fix what has gradients
            part.requires_grad_(has_joined)
        totals = np.zeros(3)
        for numbers in self.schedule.batches(step):
            totals += self._backward(numbers)
        loss = Loss(*self.ranks.sum(*totals.tolist()))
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
        examples = self.student.examples(self.windows.training(own or numbers[:1]))
        loss, nats = self.replicated(examples, own or numbers[:1])
        self.ranks.accelerator.backward(loss * bool(own))
        return (float(nats), len(examples.labels), self.student.bytes_in(examples.labels)) if own else (0.0, 0, 0)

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
