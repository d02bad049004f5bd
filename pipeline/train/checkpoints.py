"""Checkpoints in accelerate's format, each published by a rename."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from tokengraft.pipeline.json_files import Json, read_json, write_json
from tokengraft.pipeline.train.resume_point import latest_checkpoint


@dataclass
class History:
    step: int = 0
    losses: list[float] = field(default_factory=list)
    validation: list[Json] = field(default_factory=list)


class Checkpoints:
    """Holds only the trained parameters: a frozen 8B body is not written at every checkpoint."""

    def __init__(self, folder: Path, accelerator: Accelerator, trained: list[torch.nn.Parameter]) -> None:
        self.folder, self.accelerator, self.trained = folder, accelerator, trained
        self.best: dict[str, torch.Tensor] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def mark_best(self) -> None:
        self.best = self._weights()

    def restore_best(self) -> None:
        self._install(self.best)

    def save(self, history: History) -> None:
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        self.accelerator.save_state(str(draft))
        save_file(self._weights(), draft / "trained.safetensors")
        save_file(self.best, draft / "best.safetensors")
        write_json(draft / "history.json", asdict(history))
        older = list(self.folder.glob("step-*"))
        draft.rename(self.folder / f"step-{history.step}")
        for path in older:
            shutil.rmtree(path)

    def resume(self) -> History:
        if (step := latest_checkpoint(self.folder)) is None:
            return History()
        latest = self.folder / f"step-{step}"
        self.accelerator.load_state(str(latest))
        self._install(load_file(latest / "trained.safetensors"))
        self.best = load_file(latest / "best.safetensors")
        return History(**read_json(latest / "history.json"))

    def _weights(self) -> dict[str, torch.Tensor]:
        return {str(i): part.detach().to("cpu", copy=True) for i, part in enumerate(self.trained)}

    def _install(self, weights: dict[str, torch.Tensor]) -> None:
        for i, part in enumerate(self.trained):
            part.data.copy_(weights[str(i)])
