"""A run's model, written outside `outputs/` as a folder that stands by itself."""

import shutil
import uuid
from pathlib import Path

from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.hub import fetch, pin_model
from tokengraft.pipeline.json_files import Json, read_json
from tokengraft.pipeline.train.course import LOSSES
from tokengraft.tasks.inspection import finished
from tokengraft.tasks.runs import Run


def export_run(run: Run, destination: Path, format_name: str, sibling: str | None) -> Json:
    """With `sibling`, that fine-tune of the run's source gets the run's vocabulary, and is exported instead."""
    if format_name not in ("hf", "gguf"):
        raise InputError(f"There is no format {format_name!r}; choose hf or gguf.")
    if sibling == "":
        raise InputError("--sibling is empty; name a fine-tune of the run's source, or leave it out.")
    destination = destination.expanduser().absolute()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already holds something; name a new or empty folder.")
    model = (run.plan.artifact(run.plan.finals["train"]) or finished(run, "init")).folder
    from tokengraft.pipeline.export.gguf import export_gguf
    from tokengraft.pipeline.export.hf import export_hf

    facts = _facts(run)
    is_untrained = not run.plan.artifact(run.plan.finals["train"])
    # The card says what was done, which may not be what was asked for.
    facts["workflow"]["train"]["tokens"] = read_json(model / LOSSES).get("tokens_in_all", 0)
    facts["workflow"]["init"]["method"] = finished(run, "init").report["method"]
    draft = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}")
    (draft / "export").mkdir(parents=True)
    try:
        report: Json = {"training_is_unfinished": is_untrained}
        if sibling:
            report["sibling"], facts = _adapt_sibling(run, model, sibling, draft / "sibling", facts)
            model = draft / "sibling"
        report |= (export_hf if format_name == "hf" else export_gguf)(model, draft / "export", facts)
        if destination.exists():  # moved into, since it may be a mount or the working folder
            for path in (draft / "export").iterdir():
                shutil.move(path, destination)
        else:
            (draft / "export").rename(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return {"folder": str(destination), "format": format_name} | report


def _facts(run: Run) -> Json:
    pin, evaluation = run.plan.inputs.pin("model"), run.plan.artifact(run.plan.finals["eval"])
    try:
        folder = fetch(pin, "tokenizer")
    except InputError:
        folder = None
    return {
        "source": pin.reference if pin.revision else Path(pin.reference).name,
        "source_folder": folder,
        "revision": pin.revision,
        "language": run.workflow.language,
        "workflow": run.workflow.model_dump(mode="json"),
        "metrics": read_json(evaluation.folder / "metrics.json") if evaluation else {},
    }


def _adapt_sibling(run: Run, model: Path, sibling: str, out: Path, facts: Json) -> tuple[Json, Json]:
    from tokengraft.pipeline.checkpoint.sibling import write_sibling

    pin = pin_model(sibling, "--sibling")
    folder = fetch(pin, "weights")
    out.mkdir()
    source = run.plan.inputs.folder("model", "weights")
    at_source_level = finished(run, "init").report.get("at_source_level", True)
    report = write_sibling(source, model, folder, out, run.workflow.init.pad_to_multiple, at_source_level)
    name = pin.reference if pin.revision else Path(pin.reference).name
    # The run's scores are not this model's.
    own = {"source": name, "source_folder": folder, "revision": pin.revision, "metrics": {}}
    return report, facts | own | {"adapted_base": facts["source"]}
