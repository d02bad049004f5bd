"""Progressive training: the embeddings and head first, then optionally the body too."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import set_seed
from torch import Tensor

from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.logits import LogitRule
from tokengraft.pipeline.checkpoint.models import context_limit, load_model, save_model
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.texts import Texts
from tokengraft.pipeline.json_files import Json, write_json
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.runtime import Runtime
from tokengraft.pipeline.train.checkpoints import Checkpoints, History
from tokengraft.pipeline.train.loss import next_token_loss
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.student import Student
from tokengraft.pipeline.train.teacher import Teacher, check_same_vocabulary
from tokengraft.pipeline.train.windows import Windows
from tokengraft.pipeline.vocab.files import load_vocabulary

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 120
_VALIDATIONS = 2


@dataclass(frozen=True)
class Course:
    """What one training run starts from."""

    start: Path
    """The model to train."""
    source: Path
    """The model before the transplant."""
    texts: Texts
    workflow: Workflow
    teacher: Path | None = None


def train(course: Course, out: Path, checkpoint_folder: Path) -> Json:
    """Write the trained model and its loss log to `out`, going on from a checkpoint if there is one."""
    trainer = Trainer(course, checkpoint_folder)
    history = trainer.checkpoints.resume()
    resumed_from = history.step
    trainer.run(history)
    best = min(history.validation, key=lambda point: point["bits_per_byte"])
    if best["step"] != history.step:
        trainer.checkpoints.restore_best()
        log.warning(
            "Training made validation worse (%.3f bits per byte at the end), so the weights of step %d (%.3f) are kept.",
            history.validation[-1]["bits_per_byte"],
            best["step"],
            best["bits_per_byte"],
        )
    save_model(trainer.student.fold(), course.start, out)
    write_json(out / "losses.json", {"training": history.losses, "validation": history.validation})
    schedule = trainer.schedule
    return {
        "steps": history.step,
        "tokens": schedule.windows * schedule.length,
        "replayed_tokens": trainer.windows.replayed(schedule.windows) * schedule.length,
        "kept_step": best["step"],
        "validation": history.validation,
        "resumed_from_step": resumed_from,
    }


class Trainer:
    def __init__(self, course: Course, checkpoint_folder: Path) -> None:
        workflow, self.settings = course.workflow, course.workflow.train
        self.runtime = Runtime.choose(workflow.device, workflow.precision)
        AcceleratorState._reset_state(reset_partial_state=True)  # a singleton, which remembers the last device
        self.accelerator = Accelerator(cpu=self.runtime.device.type == "cpu", device_placement=False)
        set_seed(workflow.seed)

        self.vocabulary = load_vocabulary(course.start)
        self.teacher = None
        if course.teacher:
            check_same_vocabulary(self.vocabulary, load_vocabulary(course.teacher), str(self.settings.teacher))
            self.teacher = Teacher(load_model(course.teacher, self.runtime), len(self.vocabulary))
        model = load_model(course.start, self.runtime)
        self.rule = LogitRule.of(model)
        self.schedule = Schedule(self.settings, min(self.settings.sequence_length, context_limit(model)))
        self.windows = Windows(
            self.vocabulary, course.texts, self.schedule.length, workflow.corpus.retain_share, workflow.seed
        )
        self.student = Student(model, read_layout(course.start).rows(), self.settings).to(self.runtime.device)
        groups = self.student.parameter_groups()
        self.peak_rates = [group["lr"] for group in groups]
        self.trained = [part for group in groups for part in group["params"]]
        self.optimizer = self.accelerator.prepare(torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True))
        self.checkpoints = Checkpoints(checkpoint_folder, self.accelerator, self.trained)

    def run(self, history: History) -> None:
        settings, steps = self.settings, self.schedule.steps
        validation_steps = settings.validation_steps or math.ceil(steps / _VALIDATIONS)
        if not history.validation:
            self._validate(history)
        saved_at = time.monotonic()
        for step in track(range(history.step, steps), "training"):
            history.losses.append(self._step(step))
            history.step = step + 1
            if history.step % validation_steps == 0 or history.step == steps:
                self._validate(history)
            overdue = time.monotonic() - saved_at > _CHECKPOINT_SECONDS
            if history.step % settings.checkpoint_steps == 0 if settings.checkpoint_steps else overdue:
                self.checkpoints.save(history)
                saved_at = time.monotonic()

    def _step(self, step: int) -> float:
        for part in self.student.body_parameters:
            part.requires_grad_(step >= self.schedule.body_start)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.schedule.rate_factor(step, group["body"])
        batches = self.schedule.batches(step)
        total = 0.0
        for first, count in batches:
            loss = self._loss(self.windows.training(first, count), self.teacher) * count / sum(n for _, n in batches)
            self.accelerator.backward(loss)
            total += loss.item()
        _require_finite(total, step)
        if self.settings.clip:
            self.accelerator.clip_grad_norm_(self.trained, self.settings.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def _loss(self, ids: Tensor, teacher: Teacher | None = None) -> Tensor:
        ids, student, runtime = ids.to(self.runtime.device), self.student, self.runtime
        wanted = teacher.read(ids[:, :-1]) if teacher else None
        with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.dtype == torch.bfloat16):
            hidden = student.hidden_states(ids[:, :-1]).flatten(0, 1)
            labels = ids[:, 1:].flatten()
            return next_token_loss(
                hidden, labels, student.head, student.bias, self.rule, wanted, self.settings.teacher_weight
            )

    @torch.no_grad()
    def _validate(self, history: History) -> None:
        windows = self.windows.validation(min(max(1024, self.settings.tokens // 16), 1 << 17))
        nats = sum(self._loss(ids).item() * ids[:, 1:].numel() for ids in windows.split(self.settings.batch_size))
        _require_finite(nats, history.step)
        bits_per_byte = nats / math.log(2) / max(1, int(self.vocabulary.lengths[windows[:, 1:].numpy()].sum()))
        if all(bits_per_byte < point["bits_per_byte"] for point in history.validation):
            self.checkpoints.mark_best()
        history.validation.append({"step": history.step, "bits_per_byte": bits_per_byte})


def _require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss} at step {step}; lower train.learning_rate or set precision to fp32."
        )
