"""The `corpus` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_validator

from tokengraft.pipeline.config.section import Name, Positive, Section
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
