"""The `train` keys."""

from typing import Annotated, Literal

from pydantic import Field

from tokengraft.pipeline.config.section import Count, Name, Positive, Section, Share


class TrainSettings(Section):
    tokens: Annotated[int, Field(ge=0)] = 16384
    origin: Name | None = Field(default=None, alias="from")
    sequence_length: Annotated[int, Field(ge=8)] = 128
    batch_size: Count = 2
    accumulation: Count = 1
    learning_rate: Positive = 1e-3
    warmup: Share = 0.05
    decay: Literal["linear", "cosine", "constant"] = "linear"
    clip: Positive | None = 1.0
    rows: Literal["auto", "all", "new"] = "auto"
    body: Literal["frozen", "lora", "full"] = "frozen"
    body_start: Annotated[float, Field(ge=0, lt=1)] = 0.5
    body_learning_rate: Positive | None = None
    lora_rank: Count = 16
    self_distillation: Annotated[float, Field(ge=0)] = 0.0
    repeated_spans: Share = 0.25
    random_splits: Share = 0.0
    teacher: Name | None = None
    teacher_weight: Share = 0.5
    validation_steps: Count | None = None
    checkpoint_steps: Count | None = None
    gradient_checkpointing: bool = False
    processes: Count = 1
    strategy: Literal["ddp", "fsdp"] = "ddp"
    tracker: Name | None = None

    def rows_for(self, mode: str) -> str:
        """`extend` promises the old rows as they were."""
        return self.rows if self.rows != "auto" else "new" if mode == "extend" else "all"
