"""Every dotted key of a workflow, as `key`, and each of its choices, as `key: choice`. A `*` stands for any name."""

from typing import Literal, get_args, get_origin

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.section import Section
from tokengraft.pipeline.config.workflow import Workflow


def workflow_keys():
    return {*_keys("", Workflow), *(f"init.method: {name}" for name in METHODS)}


def _keys(key, annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, inner in annotation.types_by_key().items():
            yield (dotted := f"{key}.{name}".lstrip("."))
            yield from _keys(dotted, inner)
    elif get_origin(annotation) is Literal:
        yield from (f"{key}: {choice}" for choice in get_args(annotation))
    else:
        for inner in get_args(annotation):
            yield from _keys(f"{key}.*" if get_origin(annotation) is dict else key, inner)
