"""From errors to one sentence and an exit status."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from tokengraft.cli.terminal import print_json, warn
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.error_messages import explain, is_system_fault

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("TOKENGRAFT_TRACEBACK"):
                raise
            message, status = explain(error), _status_of(error)
            if status == INTERRUPTED:
                message = "Interrupted. Finished stages are kept, and the same command goes on from them."
            warn(message if status == INTERRUPTED else f"Error: {message}")
            if arguments.get("as_json"):
                print_json({"error": message})
            raise typer.Exit(status) from None

    return guarded


def _status_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return BAD_INPUT if isinstance(error, InputError | OSError) and not is_system_fault(error) else FAILED
