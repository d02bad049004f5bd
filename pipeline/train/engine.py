"""The one training loop. A recipe gives it a student and phases: what trains, on which batches, with which losses."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tokengraft.pipeline.model.blocks import activation_values
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import parts, track
from tokengraft.pipeline.train.checkpoints import Checkpoints, TrainLog
from tokengraft.pipeline.train.curve import cooldown_steps, describe_curve, judged_score
from tokengraft.pipeline.train.distributed import Ranks, whole
from tokengraft.pipeline.train.spec import PASSES, TrainingSpec, Validation, plain_score
from tokengraft.pipeline.train.student import Counted, Loss, ParamGroup, Student

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 120
# One halfway, to tell whether more training would help.
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 2, 10
# So that validation takes a twentieth of the time, and a short run does not choose among its steps by noise.
_TOKENS_PER_VALIDATION_TOKEN = 16
_SHARE_OF_FREE_MEMORY = 0.7
_LM_HEAD_SHARE = 0.1

Batches = Callable[[range, range], Counted]
"""Given the numbers of a batch's windows, and those of them that this process is to read now.

It depends on nothing else but the seed. So resuming needs no sampler state, and the number of ranks changes no result.
"""


@dataclass(frozen=True)
class Phase:
    name: str
    """`PASSES` has its cost."""
    groups: Sequence[ParamGroup]
    batches: Batches
    losses: Sequence[Loss]
    """The first is the one that is logged."""
    windows: int
    batch_size: int
    accumulation: int = 1
    is_warm_start: bool = False
    """Those come first. Their steps are not of the budget, and they are undone unless validation improves."""

    @property
    def cost(self) -> float:
        """Beside the other phases', to tell the time that is left."""
        return self.windows * (PASSES[self.name].backbone + _LM_HEAD_SHARE * PASSES[self.name].lm_head)

    @property
    def steps(self) -> int:
        return math.ceil(self.windows / (self.batch_size * self.accumulation))

    def numbers(self, step: int) -> list[range]:
        """Of the windows in each batch that this step accumulates."""
        size = self.batch_size
        first, end = step * size * self.accumulation, min(self.windows, (step + 1) * size * self.accumulation)
        return [range(start, min(start + size, end)) for start in range(first, end, size)]


@dataclass(frozen=True)
class Recipe:
    student: Student
    phases: Sequence[Phase]
    length: int
    """Tokens in a window."""
    measure: str
    """What its score is stored as: `bits_per_byte`, or `divergence` from a teacher."""
    validate: Callable[[], Validation]
    validation_tokens: int
    write: Callable[[Json], None]
    """Given the loss log. Every rank calls it."""
    start: Validation | None = None
    """What `validate` would give before training, if that is known."""
    report: Json = field(default_factory=dict)
    """Its keys that end in `_tokens` count parts of the whole budget."""


@torch.no_grad()
def mean_losses(student: Student, batches: Sequence[Counted], losses: Sequence[Loss], ranks: Ranks) -> np.ndarray:
    """Each loss's score. The ranks share the batches out, and all make the same number of passes."""
    totals = np.zeros(1 + len(losses))
    for first in range(0, len(batches), ranks.count):
        batch = batches[min(first + ranks.index, len(batches) - 1)]
        totals += (first + ranks.index < len(batches)) * np.array([batch.size, *student(batch, losses).tolist()])
    size, *sums = ranks.sum(*totals.tolist())
    return np.array(sums) / max(size, 1e-9)


def _judged(point: Validation) -> float:
    return math.inf if point.get("doubtful") else judged_score(point)


class Engine:
    def __init__(self, recipe: Recipe, spec: TrainingSpec, ranks: Ranks) -> None:
        self.recipe, self.spec, self.settings, self.ranks = recipe, spec, spec.settings, ranks
        used = {part for phase in recipe.phases for group in phase.groups for part in group.parameters}
        self.trained = {name: part for name, part in recipe.student.named_parameters() if part in used}
        self.checkpoints = Checkpoints(spec.checkpoints, ranks, self.trained)
        self.log = TrainLog()
        self.at_once = self._windows_that_fit()

    def train(self) -> Json:
        """Goes on from a checkpoint if there is one, writes the best weights, and reports."""
        recipe, self.log = self.recipe, self.checkpoints.resume()
        resumed_from, budget = self.log.step, [phase for phase in recipe.phases if not phase.is_warm_start]
        self.ranks.accelerator.init_trackers(self.settings.tracker or "")
        if not self.log.validation:
            self._note(recipe.start or recipe.validate())
        left = recipe.phases[self.log.phase :]
        with _deferred_stop() as stop:
            for phase, share in zip(left, parts(*(one.cost for one in left)), strict=True):
                with share:
                    self._run(phase, stop)
                self.log.phase, self.log.phase_step, self.log.cooldown = self.log.phase + 1, 0, []
        kept, tokens, planned = self._keep_best(), self.log.tokens, sum(one.windows for one in budget) * recipe.length
        shares = {key: count * tokens // planned for key, count in recipe.report.items() if key.endswith("_tokens")}
        give_back_memory()
        recipe.write(
            {
                "steps_in_all": self.spec.earlier_steps() + self.log.step,
                "tokens_in_all": self.spec.earlier_tokens() + tokens,
                "tokens_per_step": budget[0].batch_size * budget[0].accumulation * recipe.length,
                "training": self.log.losses,
                f"training_{recipe.measure}": self.log.scores,
                "validation": self.log.validation,
            }
        )
        return {
            "steps": self.log.step,
            "tokens": tokens,
            "budget": planned,
            **describe_curve(self.log.validation, stopped_early=tokens < planned),
            "body": self.settings.body,
            "processes": self.ranks.count,
            "kept_step": kept,
            **recipe.report | shares,
            "phases": self.log.phases,
            "validation": self.log.validation,
            "resumed_from_step": resumed_from,
        }

    def _run(self, phase: Phase, stop: threading.Event) -> None:
        settings, done, optimizer = self.settings, self.log, self.optimizer(phase)
        optimizer.state.update(self.checkpoints.take_optimizer_state())
        affordable = settings.tokens // (_TOKENS_PER_VALIDATION_TOKEN * self.recipe.validation_tokens)
        validations = min(max(_FEWEST_VALIDATIONS, affordable), _MOST_VALIDATIONS)
        every = settings.validation_steps or math.ceil(phase.steps / validations)
        if not done.phase_step:
            done.phases.append({"name": phase.name, "tokens": phase.windows * self.recipe.length})
        saved_at = began = time.monotonic()
        for step in track(range(done.phase_step, phase.steps), phase.name):
            if step == (end := done.cooldown[1] if done.cooldown else phase.steps):
                break
            loss, score = self.step(phase, optimizer, step)
            done.phase_step = step + 1
            if not phase.is_warm_start:
                done.add_step(loss, score, sum(map(len, phase.numbers(step))) * self.recipe.length)
                self.ranks.accelerator.log({"train/loss": loss, f"train/{self.recipe.measure}": score}, done.step)
            if done.phase_step == end:
                log.info("%s took %.1f s", phase.name, time.monotonic() - began)
            if done.phase_step == end or (done.phase_step % every == 0 and not phase.is_warm_start):
                self._validate(phase)
                self._cool_down_if_stalled(phase)
            stopping, overdue = self.ranks.sum(stop.is_set(), time.monotonic() - saved_at > _CHECKPOINT_SECONDS)
            is_counted = settings.checkpoint_steps and not phase.is_warm_start
            if stopping or (done.step % (settings.checkpoint_steps or 1) == 0 if is_counted else overdue):
                self.checkpoints.save(done, optimizer)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt

    def _cool_down_if_stalled(self, phase: Phase) -> None:
        """Every rank has the same scores, and a checkpoint holds the decision."""
        done = self.log
        joined = done.step - done.phase_step + max(int(phase.steps * group.start) for group in phase.groups)
        points = [point for point in done.validation if point["step"] > joined]
        if not done.cooldown and (more := cooldown_steps(points, done.phase_step, phase.steps)):
            done.cooldown = [done.phase_step, end := done.phase_step + more]
            done.phases[-1]["tokens"] = end * phase.batch_size * phase.accumulation * self.recipe.length
            log.warning("Validation stopped improving, so training ends after %d of its %d steps.", end, phase.steps)

    def optimizer(self, phase: Phase) -> torch.optim.Optimizer:
        groups = [{"params": group.parameters} for group in phase.groups]
        return torch.optim.Adam(groups, betas=(0.9, 0.95), fused=not self.ranks.shards)

    def step(self, phase: Phase, optimizer: torch.optim.Optimizer, step: int) -> tuple[float, float]:
        """The first loss, for each label and as a score."""
        factors = [self._rate_factor(step, int(phase.steps * group.start), phase.steps) for group in phase.groups]
        active = [part for group, on in zip(phase.groups, factors, strict=True) if on for part in group.parameters]
        idle = set(self.trained.values()) - set(active)
        for part in self.trained.values():
            if not isinstance(part, DTensor):  # FSDP fixes what has gradients
                part.requires_grad_(part not in idle)
        totals = np.zeros(3)
        for numbers in phase.numbers(step):
            for first in range(0, len(numbers), self.at_once):
                totals += self._backward(phase, numbers, numbers[first : first + self.at_once])
        loss, count, size = self.ranks.sum(*totals.tolist())
        for part in idle:
            part.grad = None
        scale = self._scale(self.ranks.average_gradients(active), loss, count)
        for own, group, factor in zip(optimizer.param_groups, phase.groups, factors, strict=True):
            own["lr"] = group.rate * factor
            if group.damping:
                own["eps"] = group.damping * scale / self.ranks.count
        optimizer.step()
        optimizer.zero_grad()
        return loss / max(1, count), loss / max(size, 1e-9)

    def _rate_factor(self, step: int, start: int, steps: int) -> float:
        done, total = step - start, steps - start
        decay = {"linear": 1 - done / total, "cosine": (1 + math.cos(math.pi * done / total)) / 2, "constant": 1.0}
        factor = max(0, min(1.0, (done + 1) / (1 + self.settings.warmup * total))) * decay[self.settings.decay]
        stalled, end = self.log.cooldown or (step, steps)
        return factor * ((end - step) / (end - stalled))

    def _backward(self, phase: Phase, numbers: range, now: range) -> tuple[float, float, float]:
        """A rank with no window of its own reads one anyway, at no weight, to stay in step with the others."""
        own = now[self.ranks.index :: self.ranks.count]
        batch = phase.batches(numbers, own or now[:1])
        sums = self.recipe.student(batch, phase.losses)
        (sums @ sums.new_tensor([loss.weight * bool(own) for loss in phase.losses])).backward()
        return (sums[0].item(), batch.count, batch.size) if own else (0, 0, 0)

    def _scale(self, gradients: list[Tensor], loss: float, count: float) -> float:
        """From the ranks' mean of sums to a clipped mean over labels."""
        scale = self.ranks.count / max(1, count)
        norm = scale * float(torch.stack([whole(gradient.norm()) for gradient in gradients]).norm())
        self._check_finite(loss + norm)
        if self.settings.clip and norm > self.settings.clip:
            scale *= self.settings.clip / norm
        for gradient in gradients:
            gradient.mul_(scale)
        return scale

    def _check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is not finite at step {self.log.step}; lower train.learning_rate, or set precision to fp32."
            )

    def _validate(self, phase: Phase) -> None:
        """Warm starts are judged together, since one may leave the next to adapt the rest of the model to it."""
        if phase.is_warm_start and self.recipe.phases[self.log.phase + 1].is_warm_start:
            return
        give_back_memory()  # or its whole softmax would come on top of what the steps have freed
        scores = self.recipe.validate()
        self._check_finite(plain_score(scores))
        if phase.is_warm_start:
            is_better = _judged(scores) < min(map(_judged, self.log.validation))
            self.log.phases = [own | {"kept": is_better} for own in self.log.phases]
            if not is_better:
                self.checkpoints.restore_best()
                return
        self._note(scores)

    def _note(self, scores: Validation) -> None:
        done, measure, score = self.log, self.recipe.measure, plain_score(scores)
        if all(_judged(scores) < _judged(point) for point in done.validation):
            self.checkpoints.mark_best()
        done.validation.append(Validation(step=done.step, tokens=done.tokens) | scores)
        self.ranks.accelerator.log({f"validation/{measure}": score}, done.step)
        log.info("step %d: %.4f %s on validation", done.step, score, measure.replace("_", " "))

    def _keep_best(self) -> int:
        """Its step."""
        best, last = min(self.log.validation, key=_judged), self.log.validation[-1]
        self.checkpoints.restore_best()
        if last.get("doubtful"):
            log.warning("Validation shows no clear gain from training, so step %d's weights are kept.", best["step"])
        elif _judged(best) < _judged(last):
            log.warning(
                "Training made validation worse (%.3f %s), so the weights of step %d (%.3f) are kept.",
                *(_judged(last), self.recipe.measure.replace("_", " "), best["step"], _judged(best)),
            )
        return best["step"]

    def _windows_that_fit(self) -> int:
        """In one pass, over all ranks. A larger batch is read in parts, whose gradients add up to the same."""
        runtime, ranks, config = self.ranks.runtime, self.ranks, self.recipe.student.model.config
        each = activation_values(config, self.settings) * runtime.dtype.itemsize
        free = runtime.free_memory() / (ranks.count if runtime.device.type == "cpu" else 1)
        # Gradients, Adam's two moments and the best weights are yet to come.
        free -= 4 * sum(part.nbytes // (ranks.count if ranks.shards else 1) for part in self.trained.values())
        fitting = int(ranks.least(max(1, _SHARE_OF_FREE_MEMORY * free / (each * self.recipe.length)))) * ranks.count
        if fitting < max(min(phase.batch_size, phase.windows) for phase in self.recipe.phases):
            log.info("Batches are read %d windows at a time, to fit the free memory.", fitting)
        return fitting


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Puts off SIGTERM and Ctrl-C, so that a step can end and a checkpoint be saved. A second Ctrl-C stops at once."""
    asked, received = threading.Event(), set()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        asked.set()

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if asked.is_set():
        raise KeyboardInterrupt
