"""The settings that signals and initializers may read."""

from dataclasses import dataclass, field

from tokengraft.pipeline.config.align import AlignSettings
from tokengraft.pipeline.config.init import InitSettings
from tokengraft.pipeline.config.workflow import Workflow


@dataclass(frozen=True)
class GraftSettings:
    mode: str
    """The tokenizer's."""
    device: str
    precision: str
    seed: int
    retain_share: float
    align: AlignSettings = field(default_factory=AlignSettings)
    init: InitSettings = field(default_factory=InitSettings)
    unties: bool = True
    keeps_old_rows: bool = False
    """`train.rows: new` holds for an extension's initializer too."""
    read_only: bool = False

    @classmethod
    def of(cls, workflow: Workflow) -> "GraftSettings":
        return cls(
            workflow.tokenizer.mode,
            workflow.device,
            workflow.precision,
            workflow.seed,
            workflow.corpus.retain_share,
            workflow.align,
            workflow.init,
            workflow.unties,
            workflow.train.rows == "new",
            workflow.tokenizer.read_only,
        )
