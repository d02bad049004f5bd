"""What a run's artifacts hold, as JSON."""

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.tasks.records import Record
from tokengraft.tasks.stages.init import WEIGHTS


def inspect_stage(record: Record, stage: str) -> Json:
    artifact, steps = record.finished(stage), record.steps_of(stage)
    return {
        "folder": str(artifact.folder),
        "report": read_json(artifact.folder / "metrics.json") or artifact.report,
        "manifest": artifact.manifest,
        "steps": {name: str(found.folder) for name, found in steps.items() if name != record.step_of(stage)},
    }


def inspect_token(record: Record, text: str) -> Json:
    """The target token that `text` spells, or each of the tokens that it splits into."""
    from tokengraft.pipeline.align.explain import explain_tokens
    from tokengraft.pipeline.vocab.files import load_vocabulary
    from tokengraft.pipeline.vocab.links import load_links

    if not text:
        raise InputError("--token is empty; give a token's text, with its leading space if it has one.")
    target = load_vocabulary(record.finished("tokenizer").folder)
    signals = load_links(record.finished("align").folder)
    initialized, folder = record.artifact("init"), record.source_folder()
    weights = load_links(initialized.folder / WEIGHTS) if initialized else {}
    source = load_vocabulary(folder) if folder else None
    return {"text": text, "has_source": bool(folder), "tokens": explain_tokens(text, source, target, signals, weights)}
