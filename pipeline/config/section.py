"""What every section of a workflow is built from."""

from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tokengraft.pipeline.config.credentials import holds_credentials
from tokengraft.pipeline.config.typed import alternatives, coerce


def _no_credentials(name: str) -> str:
    # Refused here because settings are stored with every run.
    if holds_credentials(name):
        raise ValueError("the value holds a password or token; remove it, and use `hf auth login` or a local copy")
    return name


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_no_credentials)]


class Section(BaseModel):
    """Reads each value in the light of its field's type, so a field needs no validator for `16k` or `yes`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, serialize_by_alias=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    shorthand: ClassVar[str | None] = None
    """The key that a value given in place of the whole section stands for."""

    @classmethod
    def types_by_key(cls) -> dict[str, Any]:
        return {field.alias or name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        is_whole = isinstance(given, cls) or (isinstance(given, dict) and "dataset" not in given)
        return given if is_whole or given is None or not cls.shorthand else {cls.shorthand: given}

    @model_validator(mode="before")
    @classmethod
    def _coerce(cls, given: Any) -> Any:
        given = cls.expand_shorthand(given)
        if not isinstance(given, dict):
            return given
        types = cls.types_by_key()
        return {
            key: coerce(value, types[key], key) if key in types else value
            for key, value in given.items()
            # A key left blank keeps its default, unless null means something to it.
            if value is not None or key not in types or type(None) in alternatives(types[key])
        }


def section_in(annotation: Any) -> type[Section] | None:
    """Also the section that a list is of."""
    for kind in alternatives(annotation):
        if get_origin(kind) is list:
            return section_in(get_args(kind)[0])
        if isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None
