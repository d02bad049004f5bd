"""Keeping passwords and tokens out of messages and stored settings."""

import re

_SECRETS = re.compile(
    r"(?<=://)[^\s\"]{1,2000}(?=@)|\bhf_[A-Za-z0-9]{30,}|(?:(?<=[?&]token=)|(?<=[Ss]ignature=))[^&\s]+"
)
_QUERY = re.compile(r"(://[^\s?'\"]{0,2000}\?)[^\s'\"]+")


def without_credentials(text: str) -> str:
    """Masks Hub tokens, and the user, password and query of addresses."""
    return _QUERY.sub(r"\1***", _SECRETS.sub("***", text))
