"""What every section of a workflow is built from."""

import os
import re
from decimal import Decimal
from itertools import groupby
from os import PathLike, fspath
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

# Keeping passwords and tokens out of messages and stored settings.

_CREDENTIALS = re.compile(
    r"(?<=://)[^\s\"]{1,2000}(?=@)|\bhf_[A-Za-z0-9]{30,}|(?:(?<=[?&]token=)|(?<=[Ss]ignature=))[^&\s]+"
)
_QUERY = re.compile(r"(://[^\s?'\"]{0,2000}\?)[^\s'\"]+")
# Masked too, though not refused: an honest name may look like these.
_POSSIBLE_SECRETS = re.compile(r"(?<=://)[^/]+(?=@)|\bhf_[A-Za-z0-9]{16,}|(?<=Bearer )\S+|(?<=token=)[^&\s]+")
_SECRET_VARIABLE = re.compile(r"TOKEN$|SECRET|PASSWORD|PASSWD|API_KEY|ACCESS_KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8


def holds_credentials(text: str) -> bool:
    """A Hub token, or the user, password or query of an address."""
    return bool(_CREDENTIALS.search(text) or _QUERY.search(text))


def redact(text: str) -> str:
    """Masks credentials, what may be one, and the secrets in the environment."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    # Both look at the text as it is, since one's mask could hide what the other goes by.
    spans = [found.span() for pattern in (_CREDENTIALS, _POSSIBLE_SECRETS) for found in pattern.finditer(text)]
    hidden = {i for span in spans for i in range(*span)}
    runs = groupby(enumerate(text), lambda placed: placed[0] in hidden)
    text = "".join("***" if is_hidden else "".join(c for _, c in run) for is_hidden, run in runs)
    return _QUERY.sub(r"\1***", text)


# From what people type to the value that a field of a known type should get.

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?) ?([a-z%]{0,3})")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,' \u00a0\u202f]\d{3})+")
_COUNTS = {"": "1", "k": "1e3", "m": "1e6", "b": "1e9", "g": "1e9", "t": "1e12", "ki": "1024", "mi": "1048576"}
_FRACTIONS = {"": "1", "%": "0.01"}
_MEGABYTES = {"": "1", "kb": "0.001", "m": "1", "mb": "1", "g": "1e3", "gb": "1e3", "tb": "1e6"}


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [leaf for member in get_args(annotation) for leaf in alternatives(member)]
    return [annotation]


def coerce(value: Any, annotation: Any, key: str) -> Any:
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
            return [coerce(one, item, key) for one in value if one is not None]
        if str not in types and value not in choices:
            several = isinstance(value, str) and get_origin(item) is Literal
            return [coerce(one, item, key) for one in (value.split(",") if several else [value])]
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


# What every section of a workflow is built from.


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
