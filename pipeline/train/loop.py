"""Progressive training: the embeddings and head first, then optionally the body too."""

import gc
import logging
import math
import time

import torch

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts, track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.checkpoints import Checkpoints, History
from tokengraft.pipeline.train.hypernetwork.language import LanguageHypernetworkTrainer
from tokengraft.pipeline.train.hypernetwork.task import TaskHypernetworkTrainer
from tokengraft.pipeline.train.language_trainer import LanguageTrainer
from tokengraft.pipeline.train.ranks import Ranks, fast_products
from tokengraft.pipeline.train.read_only import ReadOnlyTrainer
from tokengraft.pipeline.train.spec import TrainingSpec, plain_score
from tokengraft.pipeline.train.stopping import deferred_stop
from tokengraft.pipeline.train.task_trainer import TaskTrainer
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.pipeline.train.validation import Loss

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 120
_MOST_VALIDATIONS = 10
# Forward passes cost half as much, so validation takes about a sixteenth of the time.
_TOKENS_PER_VALIDATION_TOKEN = 8


def train(spec: TrainingSpec) -> Json:
    """Write the trained model and its loss log, going on from a checkpoint if there is one."""
    ranks = Ranks(spec.settings, Runtime.choose(spec.device, spec.precision), str(spec.tracker_folder))
    with fast_products(ranks.runtime), torch.enable_grad():  # a Python caller may have turned gradients off
        report = _train(spec, ranks)
    # DDP must go before its process group does. As the group's last owner it would wait for the group's threads
    # while holding the GIL, which they may need.
    if ranks.count > 1:
        gc.collect()
    ranks.accelerator.end_training()
    return report


def _trainer_for(spec: TrainingSpec) -> type[Trainer]:
    if folder_kind(spec.source) not in LANGUAGE_MODELS:
        return TaskHypernetworkTrainer if spec.sampled else TaskTrainer
    if spec.read_only:
        return ReadOnlyTrainer
    return LanguageHypernetworkTrainer if spec.sampled else LanguageTrainer


def _train(spec: TrainingSpec, ranks: Ranks) -> Json:
    trainer = _trainer_for(spec)(spec, ranks)
    checkpoints = Checkpoints(spec.checkpoints, ranks, trainer.trained, trainer.optimizer)
    history = checkpoints.resume()
    resumed_from = history.step
    ranks.accelerator.init_trackers(spec.settings.tracker or "")
    warming, stepping = parts(0 if history.validation else trainer.warm_start_cost(), spec.settings.tokens)
    if not history.validation:
        _note_validation(trainer.start_loss, trainer, checkpoints, history)
        with warming:
            trainer.warm_start()
    with stepping:
        _run(trainer, checkpoints, history)
    best = min(history.validation, key=_judged)
    if best["step"] != history.step:
        checkpoints.restore_best()
    if history.validation[-1].get("doubtful"):
        log.warning("Validation shows no clear gain from training, so the weights of step %d are kept.", best["step"])
    elif _judged(best) < _judged(history.validation[-1]):
        log.warning(
            "Training made validation worse (%.3f %s), so the weights of step %d (%.3f) are kept.",
            *(
                _judged(history.validation[-1]),
                trainer.start_loss.measure.replace("_", " "),
                best["step"],
                _judged(best),
            ),
        )
    trainer.write(history)
    schedule = trainer.schedule
    return {
        "steps": history.step,
        "tokens": schedule.windows * schedule.length,
        "body": trainer.settings.body,
        "processes": ranks.count,
        "kept_step": best["step"],
        **trainer.report(),
        "validation": history.validation,
        "resumed_from_step": resumed_from,
    }


def _judged(point: Json) -> float:
    """A student may come nearer to its teacher while it predicts the text itself worse."""
    return math.inf if point.get("doubtful") else point.get("taught", plain_score(point))


def _run(trainer: Trainer, checkpoints: Checkpoints, history: History) -> None:
    settings, steps, ranks = trainer.settings, trainer.schedule.steps, trainer.ranks
    affordable = settings.tokens // (_TOKENS_PER_VALIDATION_TOKEN * trainer.validation_size)
    validation_steps = settings.validation_steps or math.ceil(steps / min(max(1, affordable), _MOST_VALIDATIONS))
    saved_at = time.monotonic()
    with deferred_stop() as stop:
        for step in track(range(history.step, steps), "training"):
            loss = trainer.step(step)
            history.step = step + 1
            history.losses.append(loss.nats / loss.tokens)
            history.bits_per_byte.append(loss.score)
            ranks.accelerator.log({"train/loss": history.losses[-1], f"train/{loss.measure}": loss.score}, history.step)
            if history.step % validation_steps == 0 or history.step == steps:
                _note_validation(trainer.validate(), trainer, checkpoints, history)
            stopping, overdue = ranks.sum(stop.is_set(), time.monotonic() - saved_at > _CHECKPOINT_SECONDS)
            if stopping or (history.step % settings.checkpoint_steps == 0 if settings.checkpoint_steps else overdue):
                checkpoints.save(history)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt


def _note_validation(loss: Loss, trainer: Trainer, checkpoints: Checkpoints, history: History) -> None:
    if not math.isfinite(loss.nats):
        raise FloatingPointError(
            f"The loss is not finite at step {history.step}; lower train.learning_rate, or set precision to fp32."
        )
    if all(_judged(loss.scores()) < _judged(point) for point in history.validation):
        checkpoints.mark_best()
    tokens = min(history.step * trainer.schedule.windows_per_step, trainer.schedule.windows) * trainer.schedule.length
    history.validation.append({"step": history.step, "tokens": tokens} | loss.scores())
    trainer.ranks.accelerator.log({f"validation/{loss.measure}": loss.score}, history.step)
    log.info("step %d: %.4f %s on validation", history.step, loss.score, loss.measure.replace("_", " "))
