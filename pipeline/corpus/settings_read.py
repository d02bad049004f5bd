"""The keys under `corpus` that each result depends on, besides its sources. Weights apply later, and are not here."""

CORPUS_SETTINGS = ("column", "documents", "encoding", "skip_broken", "max_mb")
RETAIN_SETTINGS = CORPUS_SETTINGS
PARALLEL_SETTINGS = ("encoding", "skip_broken")
"""And its two columns."""
