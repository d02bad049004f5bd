"""The `align` and `init` stages: a step for each signal that the run's methods read, and one for each method."""

from functools import partial
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import METHODS, SIGNALS, Entry, signals_of
from tokengraft.pipeline.config.workflow import embedding_rows
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind, is_served_tied
from tokengraft.pipeline.hub.repository import folder_at_hand
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.memory import drop
from tokengraft.pipeline.train.spec import LOSSES, plain_score
from tokengraft.tasks.steps.corpus import TextSteps, texts_of, vocabulary_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.steps.tokenizer import tokenizer_parent
from tokengraft.tasks.steps.train import probe_step
from tokengraft.tasks.steps.translation import languages_of
from tokengraft.tasks.store.artifacts import copy_artifact

if TYPE_CHECKING:
    from tokengraft.pipeline.align.signal import TokenizerPair

WEIGHTS = "weights"
"""The folder, inside the model's, that says which source embeddings went into each new one."""
_PLAN = "trade.json"
_VECTORS = "vectors.safetensors"
_VERSION = 2
"""Of what all methods share."""


def signal_steps(inputs: Inputs, text: TextSteps, target: Step) -> dict[str, Step]:
    names = (signal for method in inputs.methods for signal in signals_of(method, inputs.workflow.init.signals))
    return {name: _signal_step(name, inputs, text, target) for name in dict.fromkeys(names)}


def align_step(signals: dict[str, Step]) -> Step:
    return Step("align", "align", _gather_signals, parents={name: Parent(step) for name, step in signals.items()})


def init_step(inputs: Inputs, text: TextSteps, target: Step, signals: dict[str, Step], tokens: Step) -> Step:
    """For `auto`, each candidate is the step that a run of that method would have, and then a short training."""
    if inputs.workflow.init.method != "auto":
        return _method_step("init", inputs.methods[0], inputs, text, target, signals)
    parents: dict[str, Parent] = {}
    for method in inputs.methods:
        candidate = _method_step(f"init:{method}", method, inputs, text, target, signals)
        probe = probe_step(f"probe:{method}", inputs, text, candidate, tokens)
        parents |= {step.name: Parent(step) for step in (candidate, probe)}
    return Step("init", "init", _choose_method, {"init.method": "auto"}, parents=parents)


def _declared(entry: Entry, inputs: Inputs, text: TextSteps, target: Step) -> tuple[Json, dict[str, Parent]]:
    """The settings and the parents that a catalog entry asks for."""
    sampled = inputs.select("align.sample_mb") | inputs.language_weights if entry.reads("corpus") else {}
    texts = text.parents(*(name for name in ("corpus", "retain", "parallel", "start") if entry.reads(name)))
    return inputs.select(*entry.settings) | sampled, tokenizer_parent(target) | texts


def _signal_step(name: str, inputs: Inputs, text: TextSteps, target: Step) -> Step:
    entry = SIGNALS[name]
    settings, parents = _declared(entry, inputs, text, target)
    read = inputs.fingerprint("model.tokenizer", *(["align.encoder"] if entry.reads("encoder") else []))
    if entry.reads("encoder"):
        parents["vectors"] = Parent(Step("vectors", "align", _embed_source, inputs.select("precision"), read))
    return Step(
        f"signal:{name}", "align", partial(_compute_signal, signal=name), settings, read, parents, version=entry.version
    )


def _method_step(
    name: str, method: str, inputs: Inputs, text: TextSteps, target: Step, signals: dict[str, Step]
) -> Step:
    entry, workflow = METHODS[method], inputs.workflow
    settings, parents = _declared(entry, inputs, text, target)
    settings |= inputs.select("init.overrides", "init.embedding_rows", "init.pad_to_multiple", "tokenizer.mode")
    settings["init.method"] = method
    if method in ("fitted", "hypernetwork"):  # they change the LM head for old tokens unless told not to
        settings["train.rows"] = "new" if workflow.train.rows == "new" else "auto"
    if settings.get("init.untie") and is_served_tied(source_config(inputs)):
        settings["init.untie"] = False
    if key := workflow.tokenizer.silencing_key:
        settings |= inputs.select(key, "align.sample_mb", "precision", "seed")
        settings |= inputs.language_weights
        parents |= text.parents("corpus", "retain", "start")
    if workflow.tokenizer.plans_for_speed:
        parents["plan"] = Parent(target, (_PLAN,))
    parents |= text.parents("parallel") if text.translated else {}
    parents |= {signals[one].name: Parent(signals[one]) for one in signals_of(method, workflow.init.signals)}
    adopted = "tokenizer.from" if entry.reads("donor") and inputs.has_donor else "tokenizer.from.tokenizer"
    read = inputs.fingerprint("model", adopted, *(["init.hypernetwork"] if entry.reads("hypernetwork") else []))
    return Step(name, "init", _initialize, settings, read, parents, version=_VERSION + entry.version)


def source_config(inputs: Inputs) -> Json:
    """Empty if the source is out of reach, which is refused only where a step has yet to read it."""
    if (folder := folder_at_hand(inputs.pin("model"))) and (config := read_json(folder / "config.json")):
        return config
    try:
        return read_json(inputs.folder("model", "tokenizer") / "config.json")
    except InputError:
        return {}


def _pair_of(job: Job) -> "TokenizerPair":
    from tokengraft.pipeline.align.signal import TokenizerPair

    source, target = (vocabulary_of(job, one) for one in (job.folder("model", "tokenizer"), job.parents["tokenizer"]))
    return TokenizerPair(source, target, job.workflow, texts_of(job, job.step.settings.get("align.sample_mb")))


def _compute_signal(job: Job, signal: str) -> Json:
    from safetensors.numpy import load_file

    from tokengraft.pipeline.align.signal import compute_signal
    from tokengraft.pipeline.vocab.alignment import save_alignments

    pair = _pair_of(job)
    if "vectors" in job.parents:
        pair.encoder = job.folder("align.encoder", "weights")
        pair.source_vectors = lambda: load_file(job.parents["vectors"] / _VECTORS)["vectors"]
    computed = compute_signal(signal, pair)
    save_alignments(computed.links, job.out)
    return computed.report


def _embed_source(job: Job) -> Json:
    from safetensors.numpy import save_file

    from tokengraft.pipeline.align.neighbours import embed_texts
    from tokengraft.pipeline.vocab.files import load_vocabulary

    texts = load_vocabulary(job.folder("model", "tokenizer")).texts
    save_file({"vectors": embed_texts(job.folder("align.encoder", "weights"), texts, job.runtime)}, job.out / _VECTORS)
    return {"tokens": len(texts)}


def _gather_signals(job: Job) -> Json:
    return {name: copy_artifact(folder, job.out) for name, folder in job.parents.items()}


def _initialize(job: Job) -> Json:
    from tokengraft.pipeline.checkpoint.layout import read_layout
    from tokengraft.pipeline.checkpoint.surgery import check_loads_faithfully, write_grafted
    from tokengraft.pipeline.init.apply import initialize
    from tokengraft.pipeline.init.graft import Graft
    from tokengraft.pipeline.model.adapters.task import task_adapter
    from tokengraft.pipeline.model.loading import take_model
    from tokengraft.pipeline.vocab.alignment import load_alignments, save_alignments
    from tokengraft.pipeline.vocab.languages import declare_prefixes

    if (method := job.workflow.init.method) != "fitted":  # the others need the memory more than the model
        drop("model")
    pair, folder = _pair_of(job), job.folder("model", "weights")
    adopted = job.folder("tokenizer.from", "tokenizer") if job.workflow.tokenizer.origin else None
    size = embedding_rows(len(pair.target), job.workflow.init, adopted)
    signals = [path for alias, path in job.parents.items() if alias.startswith("signal:")]
    has_donor = "tokenizer.from" in job.step.inputs
    donor = read_layout(job.folder("tokenizer.from", "embeddings")).rows() if has_donor else None
    languages = languages_of(job)
    result = initialize(
        method,
        Graft(
            pair.source,
            pair.target,
            pair.settings,
            pair.texts,
            stored_rows=read_layout(folder).stored_rows(),
            may_untie="plan" not in job.parents or not read_json(job.parents["plan"] / _PLAN)["chosen"]["tied"],
            links={name: links for signal in signals for name, links in load_alignments(signal).items()},
            load_model=lambda: take_model(folder, pair.runtime),
            donor=None if donor is None else donor.fitted_to(len(pair.target)),
            as_task=None if folder_kind(folder) in LANGUAGE_MODELS else partial(task_adapter, folder=folder),
            languages=languages,
        ),
    )
    write_grafted(folder, pair.source, pair.target, result.rows.padded(size), job.out)
    if languages:
        declare_prefixes(languages, job.out)
    (job.out / WEIGHTS).mkdir()
    save_alignments(result.weights, job.out / WEIGHTS)
    return result.report | {"embedding_rows": size, "loading": check_loads_faithfully(job.out)}


def _choose_method(job: Job) -> Json:
    ranking: list[Json] = []
    for alias, folder in job.parents.items():
        if alias.startswith("probe:"):
            curve = list(map(plain_score, read_json(folder / LOSSES)["validation"]))
            ranking.append({"method": alias.removeprefix("probe:"), "initial": curve[0], "probed": min(curve)})
    ranking.sort(key=lambda candidate: candidate["probed"])
    report = copy_artifact(job.parents[f"init:{ranking[0]['method']}"], job.out)
    write_json(job.out / "ranking.json", {"ranking": ranking})
    return report | {"ranking": ranking}
