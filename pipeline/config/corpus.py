"""The `corpus` keys."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokengraft.pipeline.config.section import Name, Positive, Section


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
