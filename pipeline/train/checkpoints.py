"""Checkpoints of what is trained and of its optimizer state, each published by a rename.

Every rank writes its own part, through torch.distributed.checkpoint, and any number of ranks can read them. A frozen
backbone is not in them. The parts are safetensors.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed.checkpoint as sharded
from torch import Tensor

from tokengraft.pipeline.system.files import Json, publish_folder, read_json, write_json
from tokengraft.pipeline.train.distributed import Ranks
from tokengraft.pipeline.train.spec import Validation, latest_checkpoint

log = logging.getLogger(__name__)

# A file is put together in memory, in several copies.
_BYTES_PER_FILE = 1 << 27


@dataclass
class TrainLog:
    step: int = 0
    """Of the budget. A warm start's steps count only in `phase_step`."""
    tokens: int = 0
    phase: int = 0
    phase_step: int = 0
    cooldown: list[int] = field(default_factory=list)
    """Once validation has stalled: the phase's step at which it did, and the one at which the phase now ends."""
    losses: list[float] = field(default_factory=list)
    """Each step's, for each label."""
    scores: list[float] = field(default_factory=list)
    validation: list[Validation] = field(default_factory=list)
    phases: list[Json] = field(default_factory=list)

    def add_step(self, loss: float, score: float, tokens: int) -> None:
        self.step, self.tokens = self.step + 1, self.tokens + tokens
        self.losses.append(loss)
        self.scores.append(score)


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks, trained: Mapping[str, Tensor]) -> None:
        self.folder, self.ranks, self.trained = folder, ranks, trained
        self.best: dict[str, Tensor] = {}
        self._resumed: dict[Tensor, dict[str, Tensor]] = {}

    def take_optimizer_state(self) -> dict[Tensor, dict[str, Tensor]]:
        """That of the phase that was resumed. Every later one starts afresh."""
        state, self._resumed = self._resumed, {}
        return state

    def mark_best(self) -> None:
        # A sharded weight keeps only its own slice, where it is.
        self.best = {
            key: part.detach().clone() if self.ranks.shards else part.detach().to("cpu", copy=True)
            for key, part in self.trained.items()
        }

    @torch.no_grad()
    def restore_best(self) -> None:
        for key, part in self.trained.items():
            part.copy_(self.best[key])

    def save(self, history: TrainLog, optimizer: torch.optim.Optimizer) -> None:
        draft, ranks = self.folder / "draft", self.ranks
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        ranks.accelerator.wait_for_everyone()
        with _unwrapped_errors():
            state = {
                f"{key}.{name}": values.detach()
                for key, part in self.trained.items()
                for name, values in {"weight": part, "best": self.best[key], **optimizer.state.get(part, {})}.items()
            }
            ends = accumulate(part.nbytes for part in state.values())
            files = {name: 1 + end // _BYTES_PER_FILE for name, end in zip(state, ends, strict=True)}
            writer = sharded.HuggingFaceStorageWriter(str(draft), files, save_distributed=True)
            writer.per_thread_copy_ahead = 0  # which needs streams, and only some devices have them
            sharded.save(state, storage_writer=writer, no_dist=ranks.count == 1)
        if ranks.is_first:
            write_json(draft / "history.json", asdict(history))
            destination, older = self.folder / f"step-{history.step}", list(self.folder.glob("step-*"))
            shutil.rmtree(destination, ignore_errors=True)  # a damaged one that could not be resumed from
            publish_folder(draft, destination)
            for path in set(older) - {destination}:
                shutil.rmtree(path)

    @torch.no_grad()
    def resume(self) -> TrainLog:
        if (step := latest_checkpoint(self.folder)) is None:
            return TrainLog()
        latest = self.folder / f"step-{step}"
        self.mark_best()
        try:
            history = TrainLog(**read_json(latest / "history.json"))
            state = self._read(latest)
        except Exception as error:  # a damaged file fails in any way
            log.info("%s could not be read: %r", latest, error)
            history = TrainLog(step=-1)
        if self.ranks.sum(history.step != step)[0]:
            log.warning("The checkpoint of step %d is damaged, so training starts again.", step)
            return TrainLog()
        for key, part in self.trained.items():
            part.copy_(state[f"{key}.weight"])
            self.best[key] = state[f"{key}.best"]
            if f"{key}.step" in state:
                self._resumed[part] = {name: state[f"{key}.{name}"] for name in ("exp_avg", "exp_avg_sq", "step")}
        return history

    def _read(self, folder: Path) -> dict[str, Tensor]:
        """Into new tensors, so that a failure halfway leaves the weights as they were."""
        reader = sharded.HuggingFaceStorageReader(str(folder))
        stored: Json = reader.read_metadata().state_dict_metadata
        if any(sum(chunk.sizes.numel() for chunk in one.chunks) < one.size.numel() for one in stored.values()):
            raise FileNotFoundError("a rank's part is missing")
        state: dict[str, Tensor] = {}
        for key, part in self.trained.items():
            state |= {f"{key}.weight": torch.empty_like(part), f"{key}.best": torch.empty_like(self.best[key])}
            if f"{key}.step" in stored:
                state |= {f"{key}.{name}": torch.empty_like(part) for name in ("exp_avg", "exp_avg_sq")}
                # A fused optimizer counts its steps on the device.
                state[f"{key}.step"] = torch.zeros((), device="cpu" if self.ranks.shards else part.device)
        with _unwrapped_errors():
            sharded.load(state, storage_reader=reader, no_dist=True)
        return state


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """torch wraps each rank's error, such as a full disk, in one that is no Exception."""
    try:
        yield
    except sharded.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
