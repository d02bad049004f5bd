"""The workflow schema. docs/workflow.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tokengraft.pipeline.catalog import METHODS

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, allow_inf_nan=False)


class HubDataset(Section):
    dataset: Name
    config: str | None = None
    split: str = "train"


Sources = Annotated[
    list[Name | HubDataset],
    BeforeValidator(lambda given: [] if given is None else given if isinstance(given, list | tuple) else [given]),
]


class ParallelText(Section):
    path: Name
    source: Name = "en"
    """The column in the language that the model knows."""
    target: str | None = None
    """The column in the new language; by default the workflow's `language`."""


class CorpusSettings(Section):
    train: Sources = []
    test: Sources = []
    retain: Sources = []
    parallel: Annotated[
        ParallelText | None, BeforeValidator(lambda given: {"path": given} if isinstance(given, str) else given)
    ] = None
    column: Name = "text"
    documents: Literal["auto", "line", "paragraph", "file"] = "auto"
    encoding: Name = "utf-8"
    max_mb: Positive | None = None
    retain_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    generated_tokens: Annotated[int, Field(ge=256)] = 16384


class TokenizerSettings(Section):
    mode: Literal["replace", "adopt"] = "replace"
    vocab_size: Count | None = None
    origin: Name | None = Field(None, alias="from")
    supertokens: Literal[False] = False
    pretokenizer: Literal["auto", "source", "qwen35"] = "auto"
    sample_mb: Positive = 256

    @model_validator(mode="after")
    def _fits_mode(self) -> Self:
        if self.mode == "adopt" and self.origin is None:
            raise ValueError("mode adopt needs tokenizer.from; set it to a Hub id or a folder")
        if self.mode == "adopt" and self.vocab_size is not None:
            raise ValueError("mode adopt keeps the adopted tokenizer's size; remove tokenizer.vocab_size")
        if self.mode == "replace" and self.origin is not None:
            raise ValueError("tokenizer.from is only for adopting; set tokenizer.mode to adopt, or remove it")
        return self

    @property
    def size(self) -> int:
        return self.vocab_size or 8192


class CooccurrenceSettings(Section):
    assignment: Literal["nearest", "one_to_one"] = "nearest"
    dimensions: Count = 300
    epochs: Count = 15


class AlignSettings(Section):
    encoder: Name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    neighbours: Count = 3
    cooccurrence: CooccurrenceSettings = CooccurrenceSettings()
    sample_mb: Positive = 64


class TokenAdaptSettings(Section):
    variant: Literal["hybrid", "local", "global"] = "hybrid"
    temperature: Positive = 0.6
    global_weight: Share = 0.3
    threshold: Share = 0.0


class InitSettings(Section):
    method: str = "fitted"
    untie: bool = True
    use_donor: bool = True
    embedding_rows: Count | None = None
    overrides: dict[Name, Name] = {}
    tokenadapt: TokenAdaptSettings = TokenAdaptSettings()
    candidates: list[str] = []
    probe_tokens: Annotated[int, Field(ge=0)] = 4096

    @field_validator("method", "candidates")
    @classmethod
    def _known_methods(cls, given: str | list[str]) -> str | list[str]:
        known = [*METHODS, "auto"] if isinstance(given, str) else list(METHODS)
        for name in [given] if isinstance(given, str) else given:
            if name not in known:
                raise ValueError(f"there is no method {name!r}; choose from {', '.join(known)}")
        return given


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


class EvalSettings(Section):
    passages: Count | Literal["all"] = 24
    samples: Annotated[int, Field(ge=0)] = 3
    control: bool = False
    long_context: Annotated[int, Field(ge=64)] | None = None


class Workflow(Section):
    model: Name
    language: Name | None = None
    corpus: CorpusSettings = CorpusSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    align: AlignSettings = AlignSettings()
    init: InitSettings = InitSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: list[Literal["hf"]] = []
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def select(self, *keys: str) -> dict[str, Any]:
        """The values at these dotted keys; a section's key stands for every key inside it."""
        return {
            name: value
            for name, value in _flatten(self.model_dump(mode="json")).items()
            if any(name == key or name.startswith(f"{key}.") for key in keys)
        }


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
