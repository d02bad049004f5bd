"""The `train` keys."""

from typing import Annotated, Literal

from pydantic import Field

from tokengraft.pipeline.config.section import Count, Name, Positive, Section, Share


class TrainSettings(Section):
    tokens: Annotated[int, Field(ge=0)] = 16384
    sequence_length: Annotated[int, Field(ge=8)] = 128
    batch_size: Count = 2
    accumulation: Count = 1
    learning_rate: Positive = 1e-3
    warmup: Share = 0.05
    decay: Literal["linear", "cosine", "constant"] = "linear"
    clip: Positive | None = 1.0
    body: Literal["frozen", "lora", "full"] = "frozen"
    body_start: Annotated[float, Field(ge=0, lt=1)] = 0.5
    body_learning_rate: Positive | None = None
    lora_rank: Count = 16
    teacher: Name | None = None
    teacher_weight: Share = 0.5
    validation_steps: Count | None = None
    checkpoint_steps: Count | None = None
