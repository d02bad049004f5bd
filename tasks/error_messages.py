"""Errors as one sentence that names the cause and the mend, with no secret in it."""

import errno
import re

from tokengraft.pipeline.config.credentials import redact
from tokengraft.pipeline.system.errors import InputError, first_line

# Libraries in Rust and C++ pass the system's errors on as text.
_FULL = re.compile(r"No space left|Disk quota|File too large|file write failed|unexpected pos", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|Unable to allocate", re.IGNORECASE)
_SAVES_MEMORY = {
    "tokenizer": "lower tokenizer.sample_mb",
    "signal": "lower align.sample_mb",
    "init": "lower tokenizer.vocab_size, or set precision to bf16",
    "train": "lower train.batch_size or train.sequence_length, set train.gradient_checkpointing, "
    "or set precision to bf16",
}
"""By kind of step."""


def explain(error: BaseException, kind: str = "") -> str:
    """`kind` is that of the step which failed."""
    return redact(_explain(error, kind))


def is_system_fault(error: BaseException) -> bool:
    """The machine's fault and not the input's, even where a reader has reported it as bad input."""
    return _system_cause(error) is not None


def _explain(error: BaseException, kind: str) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if cause := _system_cause(error, kind):
        return cause
    if isinstance(error, InputError | FloatingPointError | ChildProcessError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return f"{error.filename} is read-only or not yours ({error.strerror}); allow writing, or set --outputs."
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} or its folder does not exist; check the path."
    return f"{type(error).__name__}: {first_line(error)}."


def _system_cause(error: BaseException | None, kind: str = "") -> str | None:
    while error:
        text = "" if isinstance(error, InputError) else str(error)
        if _FULL.search(text):
            return f"The disk is full ({first_line(error)}); free some space, perhaps with `tokengraft gc`."
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
            mend = _SAVES_MEMORY.get(kind, "free some, or set precision to bf16")
            return f"The machine ran out of memory; {mend}."
        error = error.__cause__
    return None
