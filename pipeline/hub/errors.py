"""What went wrong with the Hub, in our own words, and when to ask again. The client's messages can quote a secret."""

import errno
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Answer = TypeVar("_Answer")

_BUSY = (429, 503)
_WAITS_SECONDS = (1.0, 2.0, 4.0, 8.0)
_LONGEST_WAIT_SECONDS = 60
_LOG_IN = "log in with `hf auth login`"
# By class name, because the client and its transport have moved and renamed their modules between versions.
_FAULTS = {
    "OfflineModeIsEnabled": "offline mode is on; unset HF_HUB_OFFLINE",
    "GatedRepoError": f"it is gated; accept its terms on the Hub and {_LOG_IN}",
    "RevisionNotFoundError": "the Hub has no such revision of it; check what follows the @",
    "RepositoryNotFoundError": f"the Hub has no such repository, or it is private; check its spelling, or {_LOG_IN}",
    "TimeoutException": "the Hub took too long to answer; try again later",
    "TimeoutError": "the Hub took too long to answer; try again later",
    "LocalProtocolError": f"the Hub token is malformed; correct HF_TOKEN, or {_LOG_IN}",
    "TransportError": "the Hub cannot be reached; check your connection, proxy and HF_ENDPOINT",
    "ConnectionError": "the Hub cannot be reached; check your connection, proxy and HF_ENDPOINT",
}
_STATUSES = {
    401: f"the Hub refused the token (HTTP 401); {_LOG_IN}",
    403: f"the Hub denies access to it (HTTP 403); ask for access, or {_LOG_IN}",
    404: "the Hub does not have it (HTTP 404); check its spelling",
    429: f"the Hub is limiting requests (HTTP 429); try again later, or {_LOG_IN}",
}


def retried(ask: Callable[[], _Answer], hurry: bool = False) -> _Answer:
    """Asks again while the Hub is busy. With `hurry`, for an answer that the cache can stand in for, once and soon."""
    waits = _WAITS_SECONDS[:1] if hurry else _WAITS_SECONDS
    for wait in waits:
        try:
            return ask()
        except Exception as error:  # the client's errors share no base class with those of its transport
            if getattr(response := _response(error), "status_code", None) not in _BUSY:
                raise
            wait = max(wait, _seconds_asked(response.headers))
            if wait > (waits[0] if hurry else _LONGEST_WAIT_SECONDS):
                raise
        time.sleep(wait)
    return ask()


def _seconds_asked(headers: Mapping[str, str]) -> int:
    """The Hub itself says it in `RateLimit`: no requests remain, and the window ends in `t` seconds."""
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 0


def _response(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def hub_fault(error: BaseException) -> str:
    """The cause and the mend, as the end of a sentence."""
    cause: BaseException | None = error
    while cause is not None:
        if fault := next((_FAULTS[kind.__name__] for kind in type(cause).__mro__ if kind.__name__ in _FAULTS), None):
            return fault
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return _STATUSES.get(status, f"the Hub is failing (HTTP {status}); try again later")
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return "the Hub's cache folder is full or read-only; free some space, or set HF_HOME to another folder"
        cause = cause.__cause__
    return f"the Hub's answer could not be used ({type(error).__name__}); check HF_ENDPOINT, or try again later"
