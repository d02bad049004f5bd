"""Errors as one sentence that names the cause and the mend, with no secret in it."""

import errno
import os
import re

from tokengraft.pipeline.config.credentials import without_credentials
from tokengraft.pipeline.errors import InputError, first_line

_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|PASSWD|API_KEY|ACCESS_KEY", re.IGNORECASE)
# Beyond `without_credentials`, which also decides what settings are refused and so must be narrower.
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")
_SHORTEST_SECRET = 8
# Libraries in Rust and C++ pass the system's errors on as text.
_FULL = re.compile(r"No space left|Disk quota|File too large|file write failed|unexpected pos", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|Unable to allocate", re.IGNORECASE)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return without_credentials(_SECRET_TEXT.sub("***", text))


def explain(error: BaseException) -> str:
    return redact(_explain(error))


def is_system_fault(error: BaseException) -> bool:
    """The machine's fault and not the input's, even where a reader has reported it as bad input."""
    return _system_cause(error) is not None


def _explain(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if cause := _system_cause(error):
        return cause
    if isinstance(error, InputError | FloatingPointError | ChildProcessError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return f"{error.filename} is read-only or not yours ({error.strerror}); allow writing, or set --outputs."
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} or its folder does not exist; check the path."
    return f"{type(error).__name__}: {first_line(error)}."


def _system_cause(error: BaseException | None) -> str | None:
    while error:
        text = "" if isinstance(error, InputError) else str(error)
        if _FULL.search(text):
            return f"The disk is full ({first_line(error)}); free some space, perhaps with `tokengraft gc`."
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
            return (
                "The machine ran out of memory; lower train.batch_size or train.sequence_length, "
                "set train.gradient_checkpointing, or set precision to bf16."
            )
        error = error.__cause__
    return None
