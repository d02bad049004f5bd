"""For our own processes: keeping libraries' progress bars and advice off the terminal."""

import os

_SETTINGS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def quiet_libraries() -> None:
    """Call it before they are imported. What the user has set stays."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
