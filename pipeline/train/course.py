"""What one training run starts from and where it writes. It travels to worker processes as JSON."""

from pathlib import Path

from pydantic import BaseModel

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.json_files import read_json

LOSSES = "losses.json"


class Course(BaseModel):
    workflow: Workflow
    start: Path
    """The initialized model."""
    source: Path
    """The model before the transplant."""
    tokens: Path
    """Token files, under `start`'s tokenizer."""
    out: Path
    checkpoints: Path
    tracker_folder: Path
    earlier: Path | None = None
    """A trained model with `start`'s vocabulary, to go on from instead."""
    teacher: Path | None = None
    keep_model: bool = True
    """If not, only the losses are written."""

    def earlier_steps(self) -> int:
        return read_json(self.earlier / LOSSES).get("steps_in_all", 1) if self.earlier else 0

    def earlier_tokens(self) -> int:
        return read_json(self.earlier / LOSSES).get("tokens_in_all", 0) if self.earlier else 0
