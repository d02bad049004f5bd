"""What every section of a workflow is built from, and how it reads values as people type them."""

import re
from decimal import Decimal
from os import PathLike, fspath
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tokengraft.pipeline.system.errors import holds_credentials

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?) ?([a-z%]{0,3})")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,' \u00a0\u202f]\d{3})+")
_COUNTS = {"": "1", "k": "1e3", "m": "1e6", "b": "1e9", "g": "1e9", "t": "1e12", "ki": "1024", "mi": "1048576"}
_FRACTIONS = {"": "1", "%": "0.01"}
_MEGABYTES = {"": "1", "kb": "0.001", "m": "1", "mb": "1", "g": "1e3", "gb": "1e3", "tb": "1e6"}


def _no_credentials(name: str) -> str:
    # Refused here because settings are stored with every run.
    if holds_credentials(name):
        raise ValueError("the value holds a password or token; remove it, and use `hf auth login` or a local copy")
    return name


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_no_credentials)]


class HiddenKey(LookupError):
    """A step read something that its cache key does not hash."""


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

    @classmethod
    def with_only(cls, values: dict[str, Any]) -> Self:
        """Of these fields alone, unchecked. Reading another raises `HiddenKey`."""
        section = cls.model_construct()
        section.__dict__.clear()
        section.__dict__.update(values)
        return section

    if not TYPE_CHECKING:  # or mypy would take any name for a field

        def __getattr__(self, name: str) -> Any:
            if name in type(self).model_fields:
                raise HiddenKey(f"{type(self).__name__}.{name} must be among the settings of the step that reads it")
            return super().__getattr__(name)

    @model_validator(mode="before")
    @classmethod
    def _coerce(cls, given: Any) -> Any:
        given = cls.expand_shorthand(given)
        if not isinstance(given, dict):
            return given
        types = cls.types_by_key()
        return {
            key: _coerced(value, types[key], key) if key in types else value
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


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [leaf for member in get_args(annotation) for leaf in alternatives(member)]
    return [annotation]


def _coerced(value: Any, annotation: Any, key: str) -> Any:
    """What is not understood is passed on as text, for validation to refuse."""
    types = alternatives(annotation)
    choices = [choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]
    takes_truth = bool in types or any(isinstance(choice, bool) for choice in choices)
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, bool) and not takes_truth:
        value = str(value).lower()  # or `tokens: true` would be one token

    item = next((get_args(kind)[0] for kind in types if get_origin(kind) in (list, tuple)), None)
    if item and value is not None:
        if isinstance(value, list | tuple):
            return [_coerced(one, item, key) for one in value if one is not None]
        if str not in types and value not in choices:
            several = isinstance(value, str) and get_origin(item) is Literal
            return [_coerced(one, item, key) for one in (value.split(",") if several else [value])]
    if not isinstance(value, str):
        return value

    word = value.strip().lower()
    if word in choices:
        return word
    if takes_truth and word in TRUTHS:
        return TRUTHS[word]
    if word == "none" and type(None) in types:
        return None
    if str not in types and (int in types or float in types):
        number = _number(word, whole=float not in types, key=key)
        return value if number is None else number
    return value


def _number(word: str, whole: bool, key: str) -> int | float | None:
    if whole and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", word):
        raise ValueError(f"{key} is {word}, whose point may or may not mark thousands; write it without the point")
    if _GROUPED.fullmatch(word):
        word = re.sub(r"\D", "", word) if whole or key.endswith("_mb") else word
    elif not whole:
        word = word.replace(",", ".")
    units = _MEGABYTES if key.endswith("_mb") else _COUNTS if whole else _FRACTIONS
    match = _QUANTITY.fullmatch(word.replace("_", ""))
    if not match or match[2] not in units:
        return None
    number = Decimal(match[1]) * Decimal(units[match[2]])
    return int(number) if whole and number == int(number) else float(number)
