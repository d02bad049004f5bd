"""The `align` and `init` stages."""

from functools import partial
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import METHODS, SIGNALS, Entry, signals_of
from tokengraft.pipeline.config.workflow import GraftSettings
from tokengraft.pipeline.hub.model_config import is_served_tied
from tokengraft.pipeline.hub.repository import folder_at_hand
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.memory import drop
from tokengraft.pipeline.train.spec import LOSSES, plain_score
from tokengraft.tasks.steps import train
from tokengraft.tasks.steps.corpus import Text, texts_of, vocabulary_of, weights_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Need, Step
from tokengraft.tasks.steps.tokenizer import needs_tokenizer
from tokengraft.tasks.store.artifacts import copy_artifact

if TYPE_CHECKING:
    from tokengraft.pipeline.align.signal import TokenizerPair

# The `align` stage: a step for each signal that the run's methods read, and one that gathers them.

_VECTORS = "vectors.safetensors"


def signal_steps(inputs: Inputs, text: Text, target: Step) -> dict[str, Step]:
    names = dict.fromkeys(
        signal for method in inputs.methods for signal in signals_of(method, inputs.workflow.init.signals)
    )
    return {name: _signal_step(name, inputs, text, target) for name in names}


def align_step(signals: dict[str, Step]) -> Step:
    return Step("align", "align", _gather, parents={name: Need(signal) for name, signal in signals.items()})


def needs_of_entry(entry: Entry, text: Text) -> dict[str, Need]:
    texts = text.needs(*(name for name in ("corpus", "retain", "parallel") if entry.reads(name)))
    return texts | (text.needs_start if entry.reads("start") else {})


def settings_of_entry(entry: Entry, inputs: Inputs) -> Json:
    sampled = inputs.select("align.sample_mb") | weights_of(inputs) if entry.reads("corpus") else {}
    return inputs.select(*entry.settings) | sampled


def _signal_step(name: str, inputs: Inputs, text: Text, target: Step) -> Step:
    entry = SIGNALS[name]
    parents = needs_tokenizer(target) | needs_of_entry(entry, text)
    read = inputs.fingerprint("model.tokenizer", *(["align.encoder"] if entry.reads("encoder") else []))
    if entry.reads("encoder"):
        vectors = Step("vectors", "align", _embed_source, settings=inputs.select("precision"), inputs=read)
        parents["vectors"] = Need(vectors)
    settings = {"signal": name} | settings_of_entry(entry, inputs)
    return Step(f"signal:{name}", "align", partial(_compute, name), entry.version, settings, read, parents)


def pairing_of(job: Job) -> "TokenizerPair":
    from tokengraft.pipeline.align.signal import TokenizerPair

    folders = job.inputs.folder("model", "tokenizer"), job.parents["tokenizer"]
    source, target = (vocabulary_of(job, folder) for folder in folders)
    return TokenizerPair(source, target, GraftSettings.of(job.workflow), texts_of(job, job.workflow.align.sample_mb))


def _compute(name: str, job: Job) -> Json:
    from safetensors.numpy import load_file

    from tokengraft.pipeline.align.signal import compute_signal
    from tokengraft.pipeline.vocab.alignment import save_links

    pairing = pairing_of(job)
    if "vectors" in job.parents:
        pairing.encoder = job.inputs.folder("align.encoder", "weights")
        pairing.source_vectors = lambda: load_file(job.parents["vectors"] / _VECTORS)["vectors"]
    signal = compute_signal(name, pairing)
    save_links(signal.links, job.out)
    return signal.report


def _embed_source(job: Job) -> Json:
    from safetensors.numpy import save_file

    from tokengraft.pipeline.align.neighbours import embed_texts
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    texts = load_vocabulary(job.inputs.folder("model", "tokenizer")).texts
    runtime = Runtime.choose(job.workflow.device, job.workflow.precision)
    vectors = embed_texts(job.inputs.folder("align.encoder", "weights"), texts, runtime)
    save_file({"vectors": vectors}, job.out / _VECTORS)
    return {"tokens": len(texts)}


def _gather(job: Job) -> Json:
    return {name: copy_artifact(folder, job.out) for name, folder in job.parents.items()}


# The `init` stage. For `auto`, each candidate is the step that a run of that method would have, then a probe.

WEIGHTS = "weights"
"""The folder, inside the model's, that says which source rows went into each row."""
_VERSION = 2
"""Of what all methods share."""


def init_step(inputs: Inputs, text: Text, target: Step, signals: dict[str, Step], tokens: Step) -> Step:
    if inputs.workflow.init.method != "auto":
        return _method_step("init", inputs.methods[0], inputs, text, target, signals)
    parents = {}
    for method in inputs.methods:
        candidate = _method_step(f"init:{method}", method, inputs, text, target, signals)
        parents[f"init:{method}"] = Need(candidate)
        parents[f"probe:{method}"] = Need(train.probe_step(f"probe:{method}", inputs, text, candidate, tokens))
    return Step("init", "init", _choose, settings={"init.method": "auto"}, parents=parents)


def _method_step(name: str, method: str, inputs: Inputs, text: Text, target: Step, signals: dict[str, Step]) -> Step:
    entry = METHODS[method]
    settings = inputs.select("init.overrides", "init.embedding_rows", "init.pad_to_multiple")
    settings |= {"init.method": method, "tokenizer.mode": inputs.workflow.tokenizer.mode}
    if method in ("fitted", "hypernetwork"):  # they change old head rows unless told not to
        settings["train.rows"] = "new" if inputs.workflow.train.rows == "new" else "auto"
    has_donor = entry.reads("donor") and inputs.has_donor
    read = inputs.fingerprint("model", "tokenizer.from" if has_donor else "tokenizer.from.tokenizer")
    read |= inputs.fingerprint("init.hypernetwork") if entry.reads("hypernetwork") else {}
    parents = needs_tokenizer(target) | needs_of_entry(entry, text)
    if inputs.workflow.tokenizer.read_only:
        settings |= inputs.select("tokenizer.read_only", "align.sample_mb", "precision", "seed") | weights_of(inputs)
        parents |= text.needs("corpus", "retain") | text.needs_start
    parents |= {
        f"signal:{signal}": Need(signals[signal]) for signal in signals_of(method, inputs.workflow.init.signals)
    }
    build = partial(_initialize, method, has_donor)
    settings |= settings_of_entry(entry, inputs)
    if settings.get("init.untie") and is_served_tied(_source_config(inputs)):
        settings["init.untie"] = False
    return Step(name, "init", build, _VERSION + entry.version, settings, read, parents)


def _source_config(inputs: Inputs) -> Json:
    """Empty if the source is out of reach, which is refused only where a step has yet to read it."""
    if (folder := folder_at_hand(inputs.pin("model"))) and (config := read_json(folder / "config.json")):
        return config
    try:
        return read_json(inputs.folder("model", "tokenizer") / "config.json")
    except InputError:
        return {}


def _initialize(method: str, has_donor: bool, job: Job) -> Json:
    from tokengraft.pipeline.checkpoint.layout import read_layout
    from tokengraft.pipeline.checkpoint.surgery import check_loads_faithfully, write_grafted
    from tokengraft.pipeline.config.workflow import embedding_rows
    from tokengraft.pipeline.init.apply import initialize
    from tokengraft.pipeline.init.graft import Graft
    from tokengraft.pipeline.model.adapters.task import task_adapter
    from tokengraft.pipeline.model.loading import take_model
    from tokengraft.pipeline.vocab.alignment import load_links, save_links

    if method != "fitted":  # the others need the memory more than the model
        drop("model")
    pairing, folder = pairing_of(job), job.inputs.folder("model", "weights")
    adopted = job.inputs.folder("tokenizer.from", "tokenizer") if job.workflow.tokenizer.origin else None
    size = embedding_rows(len(pairing.target), job.workflow.init, adopted)
    signals = [path for alias, path in job.parents.items() if alias.startswith("signal:")]
    donor = read_layout(job.inputs.folder("tokenizer.from", "rows")).rows() if has_donor else None
    result = initialize(
        method,
        Graft(
            pairing.source,
            pairing.target,
            pairing.settings,
            pairing.texts,
            stored_rows=read_layout(folder).stored_rows(),
            links={name: links for signal in signals for name, links in load_links(signal).items()},
            load_model=lambda: take_model(folder, pairing.runtime),
            donor=None if donor is None else donor.fitted_to(len(pairing.target)),
            as_task=partial(task_adapter, folder=folder) if job.inputs.pin("model").is_task_model else None,
        ),
    )
    write_grafted(folder, pairing.source, pairing.target, result.rows.padded(size), job.out)
    (job.out / WEIGHTS).mkdir()
    save_links(result.weights, job.out / WEIGHTS)
    return result.report | {"embedding_rows": size, "loading": check_loads_faithfully(job.out)}


def _choose(job: Job) -> Json:
    ranking: list[Json] = []
    for alias, folder in job.parents.items():
        if alias.startswith("probe:"):
            curve = list(map(plain_score, read_json(folder / LOSSES)["validation"]))
            ranking.append({"method": alias.removeprefix("probe:"), "initial": curve[0], "probed": min(curve)})
    ranking.sort(key=lambda candidate: candidate["probed"])
    report = copy_artifact(job.parents[f"init:{ranking[0]['method']}"], job.out)
    write_json(job.out / "ranking.json", {"ranking": ranking})
    return report | {"ranking": ranking}
