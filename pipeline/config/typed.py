"""From what people type to the value that a field of a known type should get."""

import re
from decimal import Decimal
from os import PathLike, fspath
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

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
