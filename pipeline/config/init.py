"""The `init` keys."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.section import Count, Name, Positive, Section, Share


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
