"""Training a hypernetwork: cached steps like a run's, and then a copy with a card in the user's folder."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from tokengraft.pipeline.config.hypernetwork import CONFIG, DEFAULTS, WEIGHTS, WORDS, check_keys
from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.hub.repository import LICENCE_FILES
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.system.kept import keeping
from tokengraft.tasks.building import build_step
from tokengraft.tasks.exporting import about_source
from tokengraft.tasks.inputs import Inputs, read_inputs
from tokengraft.tasks.invocation import Invocation
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.preflight import preflight_hypernetwork
from tokengraft.tasks.request import read_request
from tokengraft.tasks.stages import hypernetwork
from tokengraft.tasks.stages.corpus import Text
from tokengraft.tasks.states import cost_of
from tokengraft.tasks.step import Step
from tokengraft.tasks.store import Store

NAME = "hypernetwork"
_FILES = {CONFIG, WEIGHTS, WORDS, "README.md", *LICENCE_FILES}


class HypernetworkPlan(Plan):
    def _ends(self, text: Text) -> tuple[dict[str, Step], Step | None]:
        return {"train": hypernetwork.step(self.inputs, text)}, None


def train_hypernetwork(store: Store, model: str, settings: Json, out: Path, invocation: Invocation) -> Json:
    check_keys(list(dotted(settings)))
    out = out.expanduser().absolute()
    _check_destination(out)
    (workflow,) = read_request(None, DEFAULTS | settings | {"model": model}, NAME).cells.values()
    if not workflow.train.tokens:
        raise InputError("train.tokens is 0, so the hypernetwork would learn nothing; raise it.")
    plan = HypernetworkPlan(read_inputs(workflow, store.hashes, {}, None), store, {})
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
    _publish(trained.folder, plan.inputs, out)
    manifests = [found.manifest for step in plan.steps.values() if (found := plan.artifact(step))]
    is_cached = trained.manifest["built_by"]["invocation"] != invocation.id
    return {"folder": str(out), "cached": is_cached} | cost_of(manifests) | trained.report


def _check_destination(out: Path) -> None:
    above = next(folder for folder in (out, *out.parents) if folder.exists())
    if above != out and not (above.is_dir() and os.access(above, os.W_OK)):
        raise InputError(f"{out} cannot be made, since {above} is no folder that can be written to; name another.")
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    if out.is_file() or (names and not (CONFIG in names and names <= _FILES)):
        raise InputError(f"{out} already holds something other than a hypernetwork; name a new or empty folder.")


def _publish(trained: Path, inputs: Inputs, out: Path) -> None:
    from tokengraft.pipeline.export.hypernetwork_card import write_hypernetwork_card

    _check_destination(out)
    out.mkdir(parents=True, exist_ok=True)
    pin = inputs.pin("model")
    with TemporaryDirectory(prefix=".draft.", dir=out.parent) as scratch:
        draft = Path(scratch)
        for name in (WEIGHTS, WORDS):
            shutil.copyfile(trained / name, draft / name)
        config = read_json(trained / CONFIG) | {"source": pin.reference, "revision": pin.revision}
        write_json(draft / CONFIG, config)
        facts = about_source(pin, inputs.folder("model", "tokenizer")) | {"language": inputs.workflow.language}
        write_hypernetwork_card(config, facts, draft)
        for path in sorted(draft.iterdir(), key=lambda path: path.name != CONFIG):
            shutil.move(path, out / path.name)
