"""Whether a model suits the formats that a workflow asks for."""

from pathlib import Path

from tokengraft.pipeline.export.gguf import check_gguf


def check_exportable(source_folder: Path, formats: list[str]) -> None:
    """Refuse, from the source's config, a format that the result could not be written in. Every model suits hf."""
    if "gguf" in formats:
        check_gguf(source_folder)
