"""What went wrong with the Hub, in our own words: the client's messages can quote a token or a password."""

import errno
import re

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


def without_secrets(reference: str) -> str:
    """For quoting what the user typed, which may be a URL with a password or token in it."""
    return re.sub(r"(?<=://)[^/]*(?=@)|\bhf_[A-Za-z0-9]{16,}|(?<=token=)[^&]+", "***", reference)
