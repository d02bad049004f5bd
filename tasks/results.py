"""What is made of a finished run: its exports, and the scores of another folder in its place."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, cast

from tokengraft.pipeline.config.catalog import EXPORTERS, load_exporter
from tokengraft.pipeline.evaluate.checks import check_run, failures
from tokengraft.pipeline.evaluate.metrics import Metrics
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.memory import keeping
from tokengraft.pipeline.train.spec import LOSSES
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.source_copy import has_fingerprint, public_name
from tokengraft.tasks.runs.states import Invocation
from tokengraft.tasks.steps import evaluate
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Step
from tokengraft.tasks.store.destination import drafting, new_folder

if TYPE_CHECKING:
    from tokengraft.pipeline.export.card import CardFacts

_ADAPTERS = {
    "beside": "transformers loads it with the model; vLLM needs `--enable-lora --lora-modules NAME=FOLDER`",
    "merged": "merged into the weights",
}


def export_run(
    run: Record, destination: Path, format_name: str, sibling: str | None, adapter: Path | None, quantize: str | None
) -> Json:
    """The run's model, as a folder that stands by itself.

    With `sibling`, that fine-tune of the run's source gets the run's vocabulary, and is exported instead.
    With `adapter`, the folder also holds that adapter of the source, made to fit.
    """
    _check_options(format_name, sibling, adapter, quantize)
    name = next((name for name in run.workflow.export if EXPORTERS[name].narrows == format_name), format_name)
    destination, model = new_folder(destination), _model(run)
    check, write = load_exporter(name, "check"), load_exporter(name, "write")
    from tokengraft.pipeline.export.card import cautions
    from tokengraft.pipeline.export.peft import write_adapter, write_merged

    report: Json = {"folder": str(destination), "format": format_name, "training_is_unfinished": not run.has("train")}
    facts = _card_facts(run, model)
    with drafting(destination, "export") as draft:
        if sibling:
            report["sibling"], facts = _adapt_sibling(run, model, sibling, draft / "sibling", facts)
            model = draft / "sibling"
        if adapter and (placed := EXPORTERS[name].adapter):
            (carried := draft / placed).mkdir()
            source = facts.source_folder or _source_weights(run)
            report["adapter"] = write_adapter(
                adapter.expanduser(), source, lambda: _source_weights(run), model, carried
            )
            facts = replace(facts, metrics=None, method={"PEFT adapter": _ADAPTERS[placed]} | facts.method)
            model = write_merged(carried, model) if placed == "merged" else model
        check(model, run.workflow)  # preflight never saw a sibling, nor a format that the run did not declare
        report |= write(model, out := draft / "export", facts, quantize and quantize.lower())
        for path in draft.glob("beside/*"):
            path.rename(out / path.name)
        files = sorted(filter(Path.is_file, out.rglob("*")))
        return report | {
            "has_source": facts.source_folder is not None,
            "failed": list(map(str, failures(facts.checks))),
            "cautions": cautions(model, facts),
            "files": {path.relative_to(out).as_posix(): path.stat().st_size for path in files},
        }


def score_folder(run: Record, reference: str, invocation: Invocation) -> Metrics:
    """The run's evaluation, with another model in the place of its result. Nothing is stored.

    The run's artifacts are found by their names in its record. A plan would go by keys, which change with a release.
    """
    folder, inputs = _model_folder(run, reference), _recorded_inputs(run)
    plan, given = Plan(inputs, run.store, {}), Step("given", "train", lambda job: {})
    final = evaluate.evaluate_step(inputs, plan.text, plan.finals["tokenizer"], None, given)

    def stored(step: Step) -> Path | None:
        if step.kind in evaluate.KINDS:  # an earlier release may have measured otherwise, the source too
            found = run.artifact(step.name) if all(stored(need.step) for need in step.parents.values()) else None
            return found.folder if found and found.manifest["ingredients"]["version"] == step.version else None
        if not (found := run.artifact(step.name)) and step.kind not in ("start", "given"):
            raise InputError(f"{run.name} has no step {step.name}; finish it with {run.rerun()}.")
        return found.folder if found else None

    @cache
    def made(step: Step) -> Path:
        if found := folder if step is given else stored(step):
            return found
        if "model" in step.inputs:
            _source_weights(run)
        parents = {alias: made(need.step) for alias, need in step.parents.items()}
        (out := Path(scratch) / step.name.replace(":", "-")).mkdir()
        with invocation.show_step(run.name, step):
            step.build(Job(step, inputs, parents, out, out, out))
        return out

    with TemporaryDirectory(prefix="tokengraft-eval-") as scratch, keeping():
        return cast(Metrics, read_json(made(final) / "metrics.json"))


def _check_options(format_name: str, sibling: str | None, adapter: Path | None, quantize: str | None) -> None:
    if not (exporter := EXPORTERS.get(format_name)):
        raise InputError(f"There is no format {format_name!r}; choose from {', '.join(EXPORTERS)}.")
    if quantize is not None and quantize.lower() not in exporter.quantizations:
        offers = [f"{kind}, with --format {name}" for name, one in EXPORTERS.items() for kind in one.quantizations]
        raise InputError(
            f"--quantize takes only {', or '.join(offers)}; make other types with a tool such as llama-quantize."
        )
    if sibling == "":
        raise InputError("--sibling is empty; name a fine-tune of the run's source, or leave it out.")
    if adapter and (sibling or not exporter.adapter):
        other = "--sibling" if sibling else f"--format {format_name}"
        raise InputError(f"--adapter does not go with {other}; merge the adapter, and name that with --sibling.")


def _model(run: Record) -> Path:
    if trained := run.artifact("train"):
        return trained.folder
    initialized = run.finished("init")
    if not run.outcome.stops_before_train:
        raise InputError(
            f"The training of {run.name} has not finished; finish it with {run.rerun()}, "
            f"or settle for the untrained model with {run.rerun('--until', 'init')}.{run.earlier_model()}"
        )
    return initialized.folder


def _card_facts(run: Record, model: Path) -> "CardFacts":
    """Only chosen settings, since others hold paths; and what was done, which may not be what was asked for."""
    from tokengraft.pipeline.corpus.folder import read_test
    from tokengraft.pipeline.export.card import CardFacts
    from tokengraft.pipeline.vocab.vocabulary import FIRST_READ_ONLY

    workflow, pin, tokens = run.workflow, run.source_pin, read_json(model / LOSSES).get("tokens_in_all", 0)
    adopted, initializer = workflow.tokenizer.origin, workflow.init.method
    method: dict[str, object] = {
        "Tokenizer mode": workflow.tokenizer.mode,
        "Adopted tokenizer": adopted and Path(public_name(run.store, adopted)).name,
        "New language code": run.read("pairs").get("new_code"),
        "Initializer": run.finished("init").report["method"] if initializer == "auto" else initializer,
        "Training tokens": tokens,
        "Backbone during training": run.finished("train").report.get("body") if tokens else None,
        "Seed": workflow.seed,
    }
    source, checks = public_name(run.store, pin.reference), check_run(run.metrics, workflow) if run.metrics else []
    has_read_only = workflow.tokenizer.read_only or FIRST_READ_ONLY in read_json(model / "tokenizer_config.json")
    facts = CardFacts(source, pin.revision, run.source_folder(), workflow.language, method, run.metrics, checks)
    return replace(facts, test_text=lambda: read_test(run.finished("corpus").folder), has_read_only=has_read_only)


def _source_weights(run: Record) -> Path:
    """A folder is judged against these. A sibling, or an adapter's embeddings, is carried over as its difference."""
    pin, fingerprint = run.source_pin, run.outcome.inputs.fingerprints["model"]
    if pin.revision:
        return fetch(pin, "weights")
    if not has_fingerprint(run.store, Path(pin.reference), fingerprint, with_weights=True):
        raise InputError(
            f"This needs the source as the run read it, but {pin.reference} has changed or gone; restore it."
        )
    return Path(pin.reference)


def _adapt_sibling(run: Record, model: Path, sibling: str, out: Path, facts: "CardFacts") -> tuple[Json, "CardFacts"]:
    from tokengraft.pipeline.checkpoint.sibling import write_sibling

    pin = pin_model(sibling, "--sibling")
    folder = fetch(pin, "weights")
    out.mkdir()
    source = _source_weights(run)
    at_source_level = run.finished("init").report.get("at_source_level", True)
    report = write_sibling(source, model, folder, out, run.workflow.init.pad_to_multiple, at_source_level)
    method = {"Vocabulary carried over from an adaptation of": facts.source} | facts.method
    name = public_name(run.store, pin.reference)
    return report, replace(facts, source=name, revision=pin.revision, source_folder=folder, method=method, metrics=None)


def _recorded_inputs(run: Record) -> Inputs:
    recorded = run.outcome.inputs
    workflow = run.workflow.model_copy(update={"eval": run.workflow.eval.model_copy(update={"control": False})})
    return Inputs(workflow, recorded.precision, recorded.scoring_precision, recorded.pins, recorded.fingerprints)


def _model_folder(run: Record, reference: str) -> Path:
    path = Path(reference).expanduser()
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise InputError(f"{reference} holds only an adapter; merge it with `merge_and_unload()`, and save that model.")
    pin = pin_model(str(path) if path.is_dir() else reference, "FOLDER")
    pin.require_model("FOLDER")
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder, own = fetch(pin, "tokenizer"), run.finished("init").folder
    if (kind := folder_kind(folder)) != folder_kind(own):
        raise InputError(f"{reference} is a {kind} model, and {run.name} made a {folder_kind(own)} one; name its like.")
    wanted, given = load_vocabulary(own).tokens, load_vocabulary(folder).tokens
    if given[: len(wanted)] != wanted:  # a fine-tune may have added a marker, such as for padding
        raise InputError(
            f"{reference} has another tokenizer than {run.name} ({len(given):,} tokens against {len(wanted):,}, or "
            "other ids); name a model that was trained on from this run's, and saved with its tokenizer."
        )
    return fetch(pin, "weights")
