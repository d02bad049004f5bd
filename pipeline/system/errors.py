"""The errors that users can mend, and messages with no password or token in them."""

import os
import re
from itertools import groupby

_CREDENTIALS = re.compile(
    r"(?<=://)[^\s\"]{1,2000}(?=@)|\bhf_[A-Za-z0-9]{30,}|(?:(?<=[?&]token=)|(?<=[Ss]ignature=))[^&\s]+"
)
_QUERY = re.compile(r"(://[^\s?'\"]{0,2000}\?)[^\s'\"]+")
# Masked too, though not refused: an honest name may look like these.
_POSSIBLE_SECRETS = re.compile(r"(?<=://)[^/]+(?=@)|\bhf_[A-Za-z0-9]{16,}|(?<=Bearer )\S+|(?<=token=)[^&\s]+")
_SECRET_VARIABLE = re.compile(r"TOKEN$|SECRET|PASSWORD|PASSWD|API_KEY|ACCESS_KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8


class InputError(ValueError):
    """Bad input. The message is one sentence that names the cause and the mend."""


class Unavailable(InputError):
    """The Hub failed. The same input may work later."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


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
