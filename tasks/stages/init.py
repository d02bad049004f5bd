"""The `init` stage. For `auto`, each candidate is the step that a run of that method would have, then a probe."""

from functools import partial

from tokengraft.pipeline.checkpoint.tying import is_served_tied
from tokengraft.pipeline.config.catalog import METHODS, signals_of
from tokengraft.pipeline.hub.repository import folder_at_hand
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.system.kept import drop
from tokengraft.pipeline.train.spec import LOSSES, plain_score
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import train
from tokengraft.tasks.stages.align import needs_of_entry, pairing_of, settings_of_entry
from tokengraft.tasks.stages.corpus import Text, weights_of
from tokengraft.tasks.stages.tokenizer import needs_tokenizer
from tokengraft.tasks.step import Job, Need, Step
from tokengraft.tasks.store import copy_artifact

WEIGHTS = "weights"
"""The folder, inside the model's, that says which source rows went into each row."""
_VERSION = 2
"""Of what all methods share."""


def step(inputs: Inputs, text: Text, target: Step, signals: dict[str, Step], tokens: Step) -> Step:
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
    from tokengraft.pipeline.checkpoint.auto_tokenizer import check_loads_faithfully
    from tokengraft.pipeline.checkpoint.layout import read_layout
    from tokengraft.pipeline.checkpoint.surgery import write_grafted
    from tokengraft.pipeline.init.apply import initialize
    from tokengraft.pipeline.init.graft import Graft
    from tokengraft.pipeline.init.padding import embedding_rows
    from tokengraft.pipeline.model.kinds.task import task_of
    from tokengraft.pipeline.model.loading import take_model
    from tokengraft.pipeline.vocab.links import load_links, save_links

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
            as_task=partial(task_of, folder=folder) if job.inputs.pin("model").is_task_model else None,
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
