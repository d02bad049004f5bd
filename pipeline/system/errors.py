"""The error that users can mend."""


class InputError(ValueError):
    """Bad input. The message is one sentence that names the cause and the mend."""


class Unavailable(InputError):
    """The Hub failed. The same input may work later."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
