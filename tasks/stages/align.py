"""The `align` stage: a step for each signal that the run's methods read, and one that gathers them."""

from functools import partial
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import SIGNALS, Entry, signals_of
from tokengraft.pipeline.config.graft import GraftSettings
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.stages.start import vocabulary_of
from tokengraft.tasks.stages.tokenizer import needs_tokenizer
from tokengraft.tasks.step import Job, Need, Step
from tokengraft.tasks.store import copy_artifact

if TYPE_CHECKING:
    from tokengraft.pipeline.align.signal import Pairing

_VECTORS = "vectors.safetensors"


def signal_steps(inputs: Inputs, text: Text, target: Step) -> dict[str, Step]:
    names = dict.fromkeys(
        signal for method in inputs.methods for signal in signals_of(method, inputs.workflow.init.signals)
    )
    return {name: _signal_step(name, inputs, text, target) for name in names}


def step(signals: dict[str, Step]) -> Step:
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


def pairing_of(job: Job) -> "Pairing":
    from tokengraft.pipeline.align.signal import Pairing

    folders = job.inputs.folder("model", "tokenizer"), job.parents["tokenizer"]
    source, target = (vocabulary_of(job, folder) for folder in folders)
    return Pairing(source, target, GraftSettings.of(job.workflow), texts_of(job, job.workflow.align.sample_mb))


def _compute(name: str, job: Job) -> Json:
    from safetensors.numpy import load_file

    from tokengraft.pipeline.align.signal import compute_signal
    from tokengraft.pipeline.vocab.links import save_links

    pairing = pairing_of(job)
    if "vectors" in job.parents:
        pairing.encoder = job.inputs.folder("align.encoder", "weights")
        pairing.source_vectors = lambda: load_file(job.parents["vectors"] / _VECTORS)["vectors"]
    signal = compute_signal(name, pairing)
    save_links(signal.links, job.out)
    return signal.report


def _embed_source(job: Job) -> Json:
    from safetensors.numpy import save_file

    from tokengraft.pipeline.align.encoder import embed_texts
    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    texts = load_vocabulary(job.inputs.folder("model", "tokenizer")).texts
    runtime = Runtime.choose(job.workflow.device, job.workflow.precision)
    vectors = embed_texts(job.inputs.folder("align.encoder", "weights"), texts, runtime)
    save_file({"vectors": vectors}, job.out / _VECTORS)
    return {"tokens": len(texts)}


def _gather(job: Job) -> Json:
    return {name: copy_artifact(folder, job.out) for name, folder in job.parents.items()}
