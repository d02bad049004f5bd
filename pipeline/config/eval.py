"""The `eval` keys."""

from typing import Annotated, Literal

from pydantic import Field

from tokengraft.pipeline.config.section import Count, Name, Section


class EvalSettings(Section):
    passages: Count | Literal["all"] = 24
    samples: Annotated[int, Field(ge=0)] = 3
    prompts: Annotated[int, Field(ge=0)] = 15
    """How many texts each model writes, to measure generation. With 0 it is not measured."""
    control: bool = False
    long_context: Annotated[int, Field(ge=64)] | None = None
    tasks: list[Name] = []
    task_limit: Count | None = None
    labelled: Name | None = None
    """For a task model: a file of inputs with their true answers."""
