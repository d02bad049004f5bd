"""Checkpoints of what is trained and of its optimizer state, each published by a rename.

They hold whole tensors in safetensors files, so a run may resume with another number of processes or
another strategy. A frozen body is not in them.
"""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tokengraft.pipeline.system.atomic import publish_folder
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.train.ranks import Ranks, placed_like, whole
from tokengraft.pipeline.train.resume_point import latest_checkpoint

log = logging.getLogger(__name__)


@dataclass
class History:
    step: int = 0
    losses: list[float] = field(default_factory=list)
    """Each step's next-token loss, in nats per token."""
    bits_per_byte: list[float] = field(default_factory=list)
    """Or a task model's divergence."""
    validation: list[Json] = field(default_factory=list)


class Checkpoints:
    def __init__(
        self, folder: Path, ranks: Ranks, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        self.folder, self.ranks, self.trained, self.optimizer = folder, ranks, trained, optimizer
        self.best: dict[str, Tensor] = {}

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

    def save(self, history: History) -> None:
        tensors = {}
        for key, part in self.trained.items():
            for name, values in {"weight": part, "best": self.best[key], **self.optimizer.state.get(part, {})}.items():
                gathered = whole(values.detach())
                if self.ranks.is_first:
                    tensors[f"{key}.{name}"] = gathered.cpu().contiguous()
        if self.ranks.is_first:
            self._publish(tensors, history)
        self.ranks.accelerator.wait_for_everyone()

    def _publish(self, tensors: dict[str, Tensor], history: History) -> None:
        draft, older = self.folder / "draft", list(self.folder.glob("step-*"))
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        save_file(tensors, draft / "state.safetensors")
        write_json(draft / "history.json", asdict(history))
        destination = self.folder / f"step-{history.step}"
        shutil.rmtree(destination, ignore_errors=True)  # a damaged one that could not be resumed from
        publish_folder(draft, destination)
        for path in set(older) - {destination}:
            shutil.rmtree(path)

    @torch.no_grad()
    def resume(self) -> History:
        if (step := latest_checkpoint(self.folder)) is None:
            return History()
        latest = self.folder / f"step-{step}"
        try:
            tensors, history = load_file(latest / "state.safetensors"), History(**read_json(latest / "history.json"))
        except (SafetensorError, OSError, InputError):
            history = History()
        if history.step != step:
            log.warning("The checkpoint of step %d is damaged, so training starts again.", step)
            return History()
        for key, part in self.trained.items():
            part.copy_(placed_like(tensors[f"{key}.weight"], part))
            best = tensors[f"{key}.best"].clone()
            self.best[key] = placed_like(best, part) if self.ranks.shards else best
            if f"{key}.step" in tensors:
                moments = {
                    name: placed_like(tensors[f"{key}.{name}"].clone(), part) for name in ("exp_avg", "exp_avg_sq")
                }
                # A fused optimizer counts its steps on the device.
                counter = tensors[f"{key}.step"].to(
                    part.device if self.optimizer.defaults["fused"] else "cpu", copy=True
                )
                self.optimizer.state[part] = moments | {"step": counter}
        return history
