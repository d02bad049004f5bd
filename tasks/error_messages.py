"""Errors as one sentence that names the cause and the mend, with no secret in it."""

import errno
import re

from tokengraft.pipeline.config.credentials import redact
from tokengraft.pipeline.system.errors import InputError, first_line

# Libraries in Rust and C++ pass the system's errors on as text.
_FULL = re.compile(r"No space left|Disk quota|File too large|file write failed|unexpected pos", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|Unable to allocate", re.IGNORECASE)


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
