"""Training a hypernetwork: cached steps like a run's, and then a copy with a card in the user's folder."""

import shutil
from pathlib import Path

from tokengraft.pipeline.config.hypernetwork import CONFIG, DEFAULTS, WEIGHTS, WORDS, check_keys, note_source
from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.memory import keeping
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.plan.preflight import preflight_hypernetwork
from tokengraft.tasks.plan.request import read_request
from tokengraft.tasks.runs.building import build_step
from tokengraft.tasks.runs.source_copy import public_name
from tokengraft.tasks.runs.states import Invocation, cost_of
from tokengraft.tasks.steps import train
from tokengraft.tasks.steps.corpus import TextSteps
from tokengraft.tasks.steps.inputs import Inputs, read_inputs
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.destination import drafting, new_folder
from tokengraft.tasks.store.run_record import RunRecord

NAME = "hypernetwork"


class HypernetworkPlan(Plan):
    def _ends(self, text: TextSteps) -> tuple[dict[str, Step], Step | None]:
        return {"train": train.hypernetwork_step(self.inputs, text)}, None


def train_hypernetwork(store: Store, model: str, settings: Json, out: Path, invocation: Invocation) -> Json:
    check_keys(list(dotted(settings)))
    (workflow,) = read_request(None, DEFAULTS | settings | {"model": model}, NAME).cells.values()
    if not workflow.train.budget:
        raise InputError("train.tokens is 0 or null, so the hypernetwork would learn nothing; raise it.")
    plan = HypernetworkPlan(read_inputs(workflow, store.hashes, RunRecord.blank(workflow).inputs, None), store, {})
    is_there = _holds(out := out.expanduser().absolute(), plan)
    out = out if is_there else new_folder(out)
    unbuilt = plan.unbuilt(None)
    if unbuilt:
        preflight_hypernetwork(plan)
    with keeping():
        for step in unbuilt:
            with invocation.show_step(NAME, step):
                build_step(plan, step, NAME, invocation.id)
    store.hashes.save()
    trained = plan.result("train")
    assert trained, "it was built above"
    if not is_there:
        _publish(store, trained.folder, plan.inputs, out)
    store.ownership.note(out / WEIGHTS)  # so that `gc` knows of this copy
    return {"folder": str(out), **cost_of(plan.built().values(), NAME, invocation.id), **trained.report}


def _holds(out: Path, plan: Plan) -> bool:
    """Whether this very network is in the folder. Then there is nothing to write, and an edited card stays."""
    if not ((trained := plan.result("train")) and all((out / name).is_file() for name in (CONFIG, WEIGHTS, WORDS))):
        return False
    return plan.store.hashes.of(out / WEIGHTS) == trained.manifest["files"][WEIGHTS]["sha256"]


def _publish(store: Store, trained: Path, inputs: Inputs, out: Path) -> None:
    from tokengraft.pipeline.experimental.stored_hypernetwork import write_hypernetwork_card
    from tokengraft.pipeline.export.card import CardFacts

    pin, folder = inputs.pin("model"), inputs.folder("model", "tokenizer")
    with drafting(out, "network") as scratch:
        (draft := scratch / "network").mkdir()
        for name in (WEIGHTS, WORDS):
            shutil.copyfile(trained / name, draft / name)
        facts = CardFacts(public_name(store, pin.reference), pin.revision, folder, inputs.workflow.language)
        config = read_json(trained / CONFIG) | {"source": facts.source, "revision": pin.revision}
        if not pin.revision:
            config |= note_source(pin.reference, inputs.fingerprints["model"])
        write_json(draft / CONFIG, config)
        write_hypernetwork_card(config, facts, draft)
