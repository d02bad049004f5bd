"""Setting a spec up, and taking its steps."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from tokengraft.pipeline.align.pieces import new_or_piece
from tokengraft.pipeline.align.signal import Pairing, compute_signal
from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.data.examples import Examples, make_examples
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.model.loading import context_limit, is_masked, load_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.reading import Reading
from tokengraft.pipeline.teacher.retokenize import Retokenizer
from tokengraft.pipeline.train import body, warm_start
from tokengraft.pipeline.train.features import Describer
from tokengraft.pipeline.train.objectives.low_states import SelfDistillation
from tokengraft.pipeline.train.objectives.source import SourceLessons, mixture_weight
from tokengraft.pipeline.train.objectives.teacher import Teacher
from tokengraft.pipeline.train.ranks import Ranks, whole
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Student, hidden_states
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.same import check_same_vocabulary

_MOST_TEACHER_WEIGHT = 0.8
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
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        workflow, runtime = spec.workflow, ranks.runtime
        self.settings, self.ranks, self.folder = workflow.train, ranks, spec.earlier or spec.start
        pairing = spec.pairing()
        self.vocabulary = pairing.target
        if spec.earlier:
            check_same_vocabulary(self.vocabulary, load_vocabulary(spec.earlier), "train.from")
        set_seed(workflow.seed)
        # A model that is to be sharded waits on the CPU, since it may not fit one device.
        waiting = torch.device("cpu") if ranks.shards else runtime.device
        dtype = torch.float32 if self.settings.body == "full" else runtime.dtype
        self.model = load_model(self.folder, Runtime(waiting, dtype), spread=False)
        self.masked = is_masked(self.model)
        body.prepare_body(self.model, self.settings)
        if ranks.shards:
            ranks.shard(blocks_of(self.model))
        self.model.to(runtime.device)
        self.trained = {f"body.{name}": part for name, part in body.trained_parameters(self.model).items()}
        self.body_parameters = list(self.trained.values())

        files = TokenFiles.open(spec.tokens)
        limit = context_limit(self.model) - 2 * self.masked
        if spec.teacher:
            limit = min(limit, context_limit(skeleton(spec.teacher)))
        self.windows = spec.windows(files, self.vocabulary, limit)
        self.schedule = Schedule(self.settings, self.windows.length)
        self.start = read_layout(self.folder).stored_rows()
        wanted = max(
            _FEWEST_VALIDATION_TOKENS,
            4 * self.start.head.shape[1],
            min(self.settings.tokens // 64, _MOST_VALIDATION_TOKENS),
        )
        self.validation = self.windows.validation(wanted * (3 if self.masked else 1))
        self._build_student(spec, pairing, files)

    def _trained_tokens(self, pairing: Pairing, pieces: Links) -> tuple[np.ndarray, np.ndarray]:
        """Whose input rows are trained, and whose head rows. An extension keeps the old input rows."""
        is_new, rows = pairing.shared < 0, self.settings.rows
        extends = pairing.workflow.tokenizer.mode == "extend" or (pairing.extends and is_new.any())
        if rows == "all" or (rows == "auto" and not extends):
            return (np.arange(min(len(is_new), len(self.start))),) * 2
        if not is_new.any():
            raise InputError("There are no new tokens to train; set train.rows to all, or train.tokens to 0.")
        in_head = is_new if rows == "new" or self.start.tied else new_or_piece(pairing, pieces)
        return np.flatnonzero(is_new), np.flatnonzero(in_head)

    def _build_student(self, spec: TrainingSpec, pairing: Pairing, files: TokenFiles) -> None:
        settings, runtime = self.settings, self.ranks.runtime
        pieces = compute_signal("pieces", pairing).links["pieces"]
        inputs, outputs = self._trained_tokens(pairing, pieces)
        hidden, labels = self._states(self.validation)
        if not hidden.isfinite().all():
            raise FloatingPointError("The model's states are not finite; check its weights, or set precision to fp32.")
        reading = Reading.open(spec.reading) if spec.reading else None
        describe = Describer(pairing, pieces, read_layout(spec.source).stored_rows(), files)
        features = describe.input(inputs, reading.alone if reading else None), describe.head(outputs, self.start)
        changes = RowChanges(self.start, *features, hidden.cpu(), runtime.dtype).to(runtime.device)
        teacher, source = None, None
        if spec.teacher:
            teacher = Teacher(
                load_model(spec.teacher, runtime, spread=False), len(self.vocabulary), settings.teacher_weight
            )
        if settings.self_distillation:
            retokenize = Retokenizer(pairing.source, self.vocabulary)
            source = SelfDistillation(load_model(spec.source, runtime, spread=False), retokenize)
        self.student = Student(self.model, changes, settings, runtime, teacher, source)
        self.replicated = self.ranks.replicate(self.student)
        self.start_loss = self.validate() if teacher else self._loss_on(hidden, labels)
        self.lessons, self.source_weight = None, None
        if reading:
            self.source_weight = self._weigh_source(SourceLessons.of(reading))
            self.lessons = SourceLessons.of(reading).weighing(self.source_weight)
        # The reading's remainder stands for exactly the rows that an extension keeps.
        kept_in_reading = (~new_or_piece(pairing, pieces)).sum() if pairing.extends else 0
        self.fits_head = not self.start.tied and len(self.vocabulary) - len(outputs) == kept_in_reading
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
    def _states(self, windows: np.ndarray) -> tuple[Tensor, Tensor]:
        """With their labels."""
        batches = list(map(self._examples, self._batched(windows)))
        hidden = torch.cat([hidden_states(self.model, examples, self.ranks.runtime) for examples in batches])
        return hidden, torch.cat([examples.labels for examples in batches])

    @torch.no_grad()
    def _loss_on(self, hidden: Tensor, labels: Tensor) -> Loss:
        return Loss(float(self.student.head_loss(hidden, labels)[0]), len(labels), self._bytes_in(labels))

    @torch.no_grad()
    def _weigh_source(self, lessons: SourceLessons) -> float:
        """By how well the source and the student each foresee the next source token in validation text."""
        reading = lessons.reading
        held, found = reading.is_held_out, []
        is_taught, following = lessons.is_taught[held].ravel(), reading.following[held].clip(min=0).reshape(-1, 1)

        def note(positions: slice, log_probabilities: Tensor, nats: Tensor) -> Tensor:
            found.append(lessons.chances(log_probabilities, following[positions])[:, 0])
            return nats.sum()

        self.student.head_loss(*self._states(reading.windows[held]), note)
        weight = mixture_weight(reading.chance[held].ravel()[is_taught], torch.cat(found).cpu().numpy()[is_taught])
        return round(_MOST_TEACHER_WEIGHT * weight, 2)

    def warm_start(self) -> Json:
        """Every rank does the same work. The figures are validation's bits per byte after each part."""
        assert self.lessons
        changes = self.student.changes
        warm_start.distil_input_rows(self.student, self.lessons.reading, self._examples)
        states = self._states(self.validation)
        losses = {"input_rows": self._loss_on(*states)}
        if self.fits_head:
            warm_start.fit_head(self.student, self.lessons)
            losses["head"] = self._loss_on(*states)
        self.ranks.agree(list(changes.parameters()))
        return {name: round(loss.bits_per_byte, 4) for name, loss in losses.items()}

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
        lesson = None
        if self.lessons and numbers[0] < self.lessons.reading.training_windows:
            length = self.schedule.length
            lesson = self.lessons.lesson(np.repeat(own or numbers[:1], length), np.tile(range(length), len(own) or 1))
        loss, nats = self.replicated(examples, lesson)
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
            taught, nats = map(float, self.student(examples))
            if first + ranks.index < len(batches):
                totals += (nats, len(examples.labels), self._bytes_in(examples.labels), taught)
        nats, tokens, size, taught = ranks.sum(*totals.tolist())
        return Loss(nats, tokens, size, taught if self.student.teacher else None)
