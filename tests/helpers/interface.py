"""What programs may rely on, as a set of lines. A release stores its set, and later commits may only add to it."""

import inspect
from typing import Literal, get_args, get_origin

import typer.main

from tokengraft import pipeline, tasks
from tokengraft.cli.main import app
from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.section import Section
from tokengraft.pipeline.config.workflow import Workflow


def interface():
    root = typer.main.get_command(app)
    commands = {"tokengraft": root} | {f"tokengraft {name}": command for name, command in root.commands.items()}
    return {
        *(line for name, command in commands.items() for line in _flags(name, command)),
        *_keys("", Workflow),
        *(f"workflow init.method: {name}" for name in METHODS),
        *(line for module in (pipeline, tasks) for name in module.__all__ for line in _signature(module, name)),
    }


def _flags(name, command):
    yield name
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    yield from (f"{name}: argument {place}" for place, _ in enumerate(arguments, 1))
    for option in (one for one in command.params if one not in arguments):
        # A flag that may be repeated may still be given once.
        values = [""] if option.is_flag else [" VALUE", " VALUE..."] if option.multiple else [" VALUE"]
        yield from (f"{name} {flag}{value}" for flag in option.opts for value in values)


def _keys(key, annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, inner in annotation.types_by_key().items():
            yield f"workflow {(dotted := f'{key}.{name}'.lstrip('.'))}"
            yield from _keys(dotted, inner)
    elif get_origin(annotation) is Literal:
        yield from (f"workflow {key}: {choice}" for choice in get_args(annotation))
    else:
        for inner in get_args(annotation):
            yield from _keys(f"{key}.*" if get_origin(annotation) is dict else key, inner)


def _signature(module, name):
    thing, full = getattr(module, name), f"{module.__name__}.{name}"
    yield full
    if inspect.isfunction(thing):
        for place, one in enumerate(inspect.signature(thing).parameters.values(), 1):
            yield f"{full}({one.name}=)"
            if one.kind is not one.KEYWORD_ONLY:
                yield f"{full}: argument {place} is {one.name}"
    elif hasattr(thing, "get_param_names"):
        yield from (f"{full}({parameter}=)" for parameter in thing.get_param_names())
