"""Learning from the source's reading before the whole model is run: the input rows, and then the head."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.model.blocks import early_depth, early_states, state_distance
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.train.loss import next_token_loss
from tokengraft.pipeline.train.soft_targets import SoftTargets
from tokengraft.pipeline.train.student import Student

INPUT_RATE = 1.5
_TOKENS_PER_INPUT_STEP = 384
# Of trained rows in a window, as a share of the mean.
_FEWEST_USES = 0.25
_STATES_PER_HEAD_STEP = 512
_WARMUP_STEPS = 5


def distil_input_rows(student: Student, reading: TeacherCache, rate: float) -> None:
    """Through the lowest third of the blocks alone."""
    depth, size = early_depth(student.model), max(1, _TOKENS_PER_INPUT_STEP // reading.windows.shape[1])

    def loss(numbers: np.ndarray) -> Tensor:
        with student.runtime.autocast():
            (states,) = early_states(student.model, student.examples(reading.windows[numbers]).inputs, [depth])
        is_shared = torch.from_numpy(reading.following[numbers] >= 0)
        return state_distance(states[is_shared.to(states.device)], reading.low_states(numbers)[is_shared])

    # Under `extend`, retained text has hardly a row to teach.
    slots, trained = student.changes.input.slots.cpu().numpy(), len(student.changes.input.ids)
    uses = (slots[reading.windows[: reading.training_windows]] < trained).sum(1)
    # Backwards, so that the windows which the whole model is about to read are not yet stale.
    numbers = np.flatnonzero(uses >= _FEWEST_USES * uses.mean())[::-1]
    batches = np.split(numbers, range(size, len(numbers), size))
    minimize(loss, batches, _groups(student, "input", INPUT_RATE * rate), "distilling input rows")


def fit_head(student: Student, targets: SoftTargets, rate: float) -> None:
    """On the source's own states, so no block is run, and with the rows that stay as one cached logit."""
    changes, reading, device = student.changes, targets.reading, student.runtime.device
    windows, places = np.nonzero(reading.following[: reading.training_windows] >= 0)

    def loss(batch: np.ndarray) -> Tensor:
        at = windows[batch], places[batch]
        states = torch.from_numpy(np.column_stack([reading.final[at], reading.total[at]])).to(device)
        head = changes.as_head(changes.head.ids[:0])
        labels = head.columns[torch.from_numpy(reading.windows[at]).to(device)]

        def logits_of(some: Tensor) -> Tensor:
            return torch.cat([student.rule.finish(head.logits(some[:, :-1])), some[:, -1:]], 1)

        return next_token_loss(states, labels, logits_of, head.size, [targets.term(*at)])[1]

    order = np.random.default_rng(0).permutation(len(windows))
    batches = np.split(order, range(_STATES_PER_HEAD_STEP, len(order), _STATES_PER_HEAD_STEP))
    minimize(loss, batches, _groups(student, ("head", "level"), rate), "fitting the head")


def _groups(student: Student, names: str | tuple[str, ...], rate: float) -> list[Json]:
    groups = student.changes.parameter_groups(rate)
    return [group | {"eps": group["damping"] or 1e-8} for group in groups if group["name"].startswith(names)]


def minimize(
    loss: Callable[[np.ndarray], Tensor], batches: Sequence[np.ndarray], groups: list[Json], activity: str
) -> None:
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    parameters = [part for group in groups for part in group["params"]]
    for step in track(range(len(batches)), activity):
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min((step + 1) / _WARMUP_STEPS, 1 - step / len(batches))
        loss(batches[step]).backward(inputs=parameters)
        optimizer.step()
        optimizer.zero_grad()
