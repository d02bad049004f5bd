"""The `corpus`, `translation`, `align`, `init`, `train` and `eval` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, WithJsonSchema, field_validator, model_validator

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.section import Count, Name, Positive, Section, Share
from tokengraft.pipeline.system.errors import InputError


def _no_address(path: str, otherwise: str = ", or name a Hub dataset as {dataset: OWNER/NAME}") -> str:
    if "://" in path:
        raise ValueError(f"addresses are not read; download the file{otherwise}")
    return path


LocalPath = Annotated[Name, AfterValidator(_no_address)]


class HubDataset(Section):
    dataset: LocalPath
    config: str | None = None
    split: str = "train"


def _kind_of_source(given: Any) -> str:
    return "[dataset]" if isinstance(given, dict | HubDataset) else "[path]"


Source = Annotated[
    Annotated[LocalPath, Tag("[path]")] | Annotated[HubDataset, Tag("[dataset]")], Discriminator(_kind_of_source)
]


class LanguageCorpus(Section):
    shorthand = "train"

    train: Annotated[list[Source], Field(min_length=1)]
    test: list[Source] = []
    weight: Positive = 1.0


class ParallelText(Section):
    shorthand = "path"

    path: Annotated[Name, AfterValidator(lambda path: _no_address(path, otherwise=""))]
    source: Name = "en"
    """The column in the language that the model knows."""
    target: str | None = None
    """The column in the new language; by default the workflow's `language`."""

    def target_column(self, language: str | None) -> str:
        if not (column := self.target or language):
            raise InputError(
                "corpus.parallel does not say which column is the new language; set corpus.parallel.target."
            )
        return column


class CorpusSettings(Section):
    shorthand = "train"

    train: list[Source] = []
    test: list[Source] = []
    languages: dict[Name, LanguageCorpus] = {}
    retain: list[Source] = []
    parallel: ParallelText | None = None
    column: Name | list[Name] | None = None
    """Several are joined in this order."""
    documents: Literal["auto", "line", "paragraph", "file"] = "auto"
    encoding: Name = "utf-8"
    skip_broken: bool = False
    max_mb: Positive | None = None
    retain_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    generated_tokens: Annotated[int, Field(ge=256)] | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column] if isinstance(self.column, str) else self.column or []

    @property
    def has_training_text(self) -> bool:
        return bool(self.train or self.languages)

    @field_validator("column")
    @classmethod
    def _one_spelling(cls, given: str | list[str] | None) -> str | list[str] | None:
        """So that `[text]` shares the cache of `text`."""
        return next(iter(given), None) if isinstance(given, list) and len(given) < 2 else given

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"there is no encoding {name!r}; use a name such as utf-8, cp1251 or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _one_way_to_name_text(self) -> Self:
        if self.languages and (self.train or self.test):
            key = "train" if self.train else "test"
            raise ValueError(f"{key} and languages are both set; move corpus.{key} to corpus.languages.NAME.{key}")
        return self


class TranslatorSettings(Section):
    """A language is named as its column of corpus.parallel is."""

    like: Name | None = None
    """A related language that the model has. With it, the run's own language is added."""
    keep: list[Name] = []
    """Further languages whose directions are replayed and checked."""
    codes: dict[Name, Name] = {}
    """The model's code for a language, where that is not its name."""
    test: Name | None = None
    """A file with a column for each language."""

    @property
    def is_set(self) -> bool:
        return bool(self.like or self.keep or self.codes or self.test)


class CooccurrenceSettings(Section):
    assignment: Literal["nearest", "one_to_one"] = "nearest"
    dimensions: Count = 300
    epochs: Count = 15


class TranslationSettings(Section):
    min_count: Positive = 10
    """Word pairs that are aligned less often than this are dropped."""


class AlignSettings(Section):
    encoder: Name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    neighbours: Count = 3
    cooccurrence: CooccurrenceSettings = CooccurrenceSettings()
    translations: TranslationSettings = TranslationSettings()
    sample_mb: Positive = 64


class TokenAdaptSettings(Section):
    variant: Literal["hybrid", "local", "global"] = "hybrid"
    temperature: Positive = 0.6
    global_weight: Share = 0.3
    threshold: Share = 0.0


class OmpSettings(Section):
    anchors: Count = 64
    """Shared tokens that each new token is rebuilt from."""
    exact: bool = False
    """Search all shared tokens at every step, instead of a shortlist."""


class InitSettings(Section):
    method: Annotated[str, WithJsonSchema({"enum": [*METHODS, "auto"]})] = "fitted"
    untie: bool = True
    signals: list[Literal["neighbours", "cooccurrence", "usage", "translations", "containers"]] = []
    """For `fitted`: further signals to blend in."""
    use_donor: bool = True
    hypernetwork: Name | None = None
    """For that method: the folder that `tokengraft hypernetwork` wrote."""
    embedding_rows: Count | None = None
    pad_to_multiple: Count = 1
    overrides: dict[Name, Name] = {}
    tokenadapt: TokenAdaptSettings = TokenAdaptSettings()
    omp: OmpSettings = OmpSettings()
    candidates: list[Annotated[str, WithJsonSchema({"enum": list(METHODS)})]] = []
    probe_tokens: Annotated[int, Field(ge=0)] = 4096

    @model_validator(mode="before")
    @classmethod
    def _implied_method(cls, given: Any) -> Any:
        return {"method": "hypernetwork"} | given if isinstance(given, dict) and given.get("hypernetwork") else given

    @field_validator("method", "candidates")
    @classmethod
    def _known_methods(cls, given: str | list[str]) -> str | list[str]:
        known = [*METHODS, "auto"] if isinstance(given, str) else list(METHODS)
        for name in [given] if isinstance(given, str) else given:
            if name not in known:
                raise ValueError(f"there is no method {name!r}; choose from {', '.join(known)}")
        return given


READ_PER_TRAINED = 3
FEWEST_TOKENS = 16384
"""That a run chooses to train on."""
_MOST_READ = 1 << 18


class TrainSettings(Section):
    budget: Annotated[int, Field(ge=0)] | None = Field(default=None, alias="tokens")
    minutes: Positive | None = None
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
    body: Literal["auto", "frozen", "lora", "full"] = "auto"
    blocks: list[int] | None = None
    """Which blocks `body` applies to, counted from 0, or from the end if negative. All by default."""
    body_start: Annotated[float, Field(ge=0, lt=1)] | None = None
    body_learning_rate: Positive | None = None
    lora_rank: Count = 32
    self_distillation: Annotated[float, Field(ge=0)] | None = None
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

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.minutes and self.budget is not None:
            raise ValueError("train.tokens and train.minutes are both set; remove one of them, or set it to null")
        return self

    @property
    def tokens(self) -> int:
        """Until a run has chosen its budget, the least stands in."""
        return FEWEST_TOKENS if self.budget is None else self.budget

    @property
    def reading_size(self) -> int:
        """In the source's tokens. Another teacher takes the source's place."""
        if not self.tokens or self.teacher:
            return 0
        return min(READ_PER_TRAINED * self.tokens, _MOST_READ) if self.read_tokens is None else self.read_tokens


class EvalSettings(Section):
    passages: Count | Literal["all"] = 24
    samples: Annotated[int, Field(ge=0)] = 3
    prompts: Annotated[int, Field(ge=0)] = 15
    """How many texts each model generates. With 0, generation is not measured."""
    control: bool = False
    long_context: Annotated[int, Field(ge=64)] | None = None
    tasks: list[Name] = []
    task_limit: Count | None = None
    labelled: Name | None = None
    """For a task model: a file of inputs with their true answers."""
