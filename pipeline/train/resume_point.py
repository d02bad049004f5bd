"""Where training would resume. Apart from checkpoints.py, because `status` must not import torch."""

from pathlib import Path


def latest_checkpoint(folder: Path) -> int | None:
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("step-*")), default=None)
