"""The `train` keys."""

from typing import Annotated, Literal

from pydantic import Field

from tokengraft.pipeline.config.section import Count, Name, Positive, Section, Share

READ_PER_TRAINED = 3
_MOST_READ = 1 << 18


class TrainSettings(Section):
    tokens: Annotated[int, Field(ge=0)] = 16384
    read_tokens: Annotated[int, Field(ge=0)] | None = None
    """How many of its own tokens the source reads as the teacher."""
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

    @property
    def reading_size(self) -> int:
        """In the source's tokens. Another teacher takes the source's place."""
        if not self.tokens or self.teacher:
            return 0
        return min(READ_PER_TRAINED * self.tokens, _MOST_READ) if self.read_tokens is None else self.read_tokens
