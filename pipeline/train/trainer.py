"""Setting a course up, and taking its steps."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from tokengraft.pipeline.align.signal import Pairing
from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.models import context_limit, is_masked, load_model
from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.runtime import Runtime
from tokengraft.pipeline.train import body
from tokengraft.pipeline.train.course import Course
from tokengraft.pipeline.train.examples import Examples, make_examples
from tokengraft.pipeline.train.features import token_features
from tokengraft.pipeline.train.loss import next_token_loss
from tokengraft.pipeline.train.ranks import Ranks, whole
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.self_distillation import SourceTeacher
from tokengraft.pipeline.train.student import Student, hidden_states
from tokengraft.pipeline.train.teacher import Teacher
from tokengraft.pipeline.train.token_files import TokenFiles
from tokengraft.pipeline.train.windows import Windows
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.same import check_same_vocabulary

_FEWEST_VALIDATION_TOKENS = 2048
_MOST_VALIDATION_TOKENS = 1 << 17


@dataclass(frozen=True)
class Loss:
    nats: float
    tokens: float
    bytes: float
    taught: float | None = None
    """With a teacher: the loss that training minimizes, in nats."""

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / max(1, self.bytes)

    def scores(self) -> dict[str, float]:
        taught = {} if self.taught is None else {"taught": self.taught / math.log(2) / max(1, self.bytes)}
        return {"bits_per_byte": self.bits_per_byte} | taught


class Trainer:
    def __init__(self, course: Course, ranks: Ranks) -> None:
        workflow, runtime = course.workflow, ranks.runtime
        self.settings, self.ranks, self.folder = workflow.train, ranks, course.earlier or course.start
        self.vocabulary = load_vocabulary(course.start)
        if course.earlier:
            check_same_vocabulary(self.vocabulary, load_vocabulary(course.earlier), "train.from")
        set_seed(workflow.seed)
        # A model that is to be sharded waits on the CPU, since it may not fit one device.
        waiting = torch.device("cpu") if ranks.shards else runtime.device
        dtype = torch.float32 if self.settings.body == "full" else runtime.dtype
        self.model = load_model(self.folder, Runtime(waiting, dtype), spread=False)
        self.masked = is_masked(self.model)
        body.prepare_body(self.model, self.settings)
        if ranks.shards:
            ranks.shard(body.blocks_of(self.model))
        self.model.to(runtime.device)
        self.trained = {f"body.{name}": part for name, part in body.trained_parameters(self.model).items()}
        self.body_parameters = list(self.trained.values())

        files = TokenFiles.open(course.tokens)
        limit = context_limit(self.model) - 2 * self.masked
        if course.teacher:
            limit = min(limit, context_limit(skeleton(course.teacher)))
        self.schedule = Schedule(self.settings, min(self.settings.sequence_length, limit))
        # Going on from an earlier run, it reads other windows than that run did.
        self.windows = Windows(
            files, self.vocabulary, self.schedule.length, workflow, workflow.seed + course.earlier_steps()
        )
        self.start = read_layout(self.folder).rows()
        wanted = max(
            _FEWEST_VALIDATION_TOKENS,
            4 * self.start.head.shape[1],
            min(self.settings.tokens // 64, _MOST_VALIDATION_TOKENS),
        )
        self.validation = self.windows.validation(wanted * (3 if self.masked else 1))
        self._build_student(course, files)

    def _build_student(self, course: Course, files: TokenFiles) -> None:
        settings, runtime = self.settings, self.ranks.runtime
        pairing = Pairing(load_vocabulary(course.source), self.vocabulary, course.workflow)
        mask = np.arange(len(self.start)) < len(self.vocabulary)
        if settings.rows_for(course.workflow.tokenizer.mode) == "new":
            mask[: len(self.vocabulary)] = pairing.shared < 0
        if not mask.any():
            raise InputError("There are no new tokens to train; set train.rows to all, or train.tokens to 0.")
        with torch.no_grad():
            batches = [self._examples(windows) for windows in self._batched(self.validation)]
            hidden = torch.cat([hidden_states(self.model, examples, runtime) for examples in batches])
        if not hidden.isfinite().all():
            raise FloatingPointError("The model's states are not finite; check its weights, or set precision to fp32.")
        features = token_features(
            pairing, read_layout(course.source).stored_rows(), self.start, files, np.flatnonzero(mask)
        )
        changes = RowChanges(self.start, features, torch.from_numpy(mask), hidden.cpu()).to(runtime.device)
        teacher: Teacher | None = None
        source = None
        if course.teacher:
            teacher = Teacher(
                load_model(course.teacher, runtime, spread=False), len(self.vocabulary), settings.teacher_weight
            )
        if settings.self_distillation:
            source = SourceTeacher(load_model(course.source, runtime, spread=False), pairing.source, self.vocabulary)
        self.student = Student(self.model, changes, settings, runtime, teacher, source)
        self.replicated = self.ranks.replicate(self.student)
        labels = torch.cat([examples.labels for examples in batches])
        self.start_loss = self.validate() if teacher else self._loss_at_start(hidden, labels)
        self.trained |= dict(changes.named_parameters("rows"))

        groups = changes.parameter_groups(settings.learning_rate)
        peak = settings.body_learning_rate or body.RATES.get(settings.body)
        # Sharded weights cannot share a group with whole ones.
        for kind in dict.fromkeys(map(type, self.body_parameters)):
            groups.append(
                {"params": [part for part in self.body_parameters if type(part) is kind], "peak": peak, "body": True}
            )
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=not self.ranks.shards)

    @torch.no_grad()
    def _loss_at_start(self, hidden: Tensor, labels: Tensor) -> Loss:
        """From the states that were read for the whitener, which saves a pass."""
        changes, rule = self.student.changes, self.student.rule
        weights = changes.head_weights()
        nats = next_token_loss(
            hidden, labels, lambda states: rule.finish(changes.logits(states, weights)), len(changes)
        )[0]
        return Loss(float(nats), len(labels), self._bytes_in(labels))

    def _batched(self, windows: np.ndarray) -> list[np.ndarray]:
        size = max(self.settings.batch_size // self.ranks.count, 512 // self.schedule.length, 1)
        return [windows[first : first + size] for first in range(0, len(windows), size)]

    def _examples(self, windows: np.ndarray) -> Examples:
        return make_examples(windows, self.vocabulary, self.masked).to(self.ranks.runtime.device)

    def _bytes_in(self, labels: Tensor) -> int:
        return int(self.vocabulary.lengths[labels.cpu().numpy()].sum())

    def step(self, step: int) -> Loss:
        has_joined = step >= self.schedule.body_start
        for part in self.body_parameters if self.ranks.count == 1 else ():  # DDP and FSDP fix what has gradients
            part.requires_grad_(has_joined)
        totals = np.zeros(3)
        for numbers in self.schedule.batches(step):
            totals += self._backward(numbers)
        loss = Loss(*self.ranks.sum(*totals.tolist()))
        trained = [part for group in self.optimizer.param_groups for part in group["params"]]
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
        examples = self._examples(self.windows.training(own or numbers[:1]))
        loss, nats = self.replicated(examples)
        self.ranks.accelerator.backward(loss * bool(own))
        return (float(nats), len(examples.labels), self._bytes_in(examples.labels)) if own else (0.0, 0, 0)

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

    @torch.no_grad()
    def validate(self) -> Loss:
        batches, totals, ranks = self._batched(self.validation), np.zeros(4), self.ranks
        for first in range(0, len(batches), ranks.count):
            examples = self._examples(batches[min(first + ranks.index, len(batches) - 1)])
            taught, nats = map(float, self.student(examples, is_training=False))
            if first + ranks.index < len(batches):
                totals += (nats, len(examples.labels), self._bytes_in(examples.labels), taught)
        nats, tokens, size, taught = ranks.sum(*totals.tolist())
        return Loss(nats, tokens, size, taught if self.student.teacher else None)
