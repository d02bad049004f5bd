"""How libraries behave in our own processes: no progress bars or advice on the terminal, and large memory pages."""

import os

_SETTINGS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # torch then faults a large tensor in with far fewer pages, which saves a tenth or more of a CPU's time.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def configure_libraries() -> None:
    """Call it before they are imported. What the user has set stays."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
