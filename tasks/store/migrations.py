"""Reading a run's run.json, whichever release wrote it, and refusing one that is damaged."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.tasks.store.artifacts import RECORD, WORKFLOW, Artifact, Store, check_format
from tokengraft.tasks.store.run_folder import RunFolder

# Reading runs that 0.1.0 stored. These rules describe that release, and never follow today's plan.

_STAGES = ("corpus", "tokenizer", "align", "init", "train", "eval")
_TOKENIZER = ("tokenizer*.json", "chat_template*")
_READ_BY_CHILDREN = (
    ("*",),
    ("test*",),
    ("train*", "validation*", "parallel*"),
    ("train*", "validation*", "test*"),
    _TOKENIZER,
    ("*.safetensors*", "config.json", "generation_config.json", *_TOKENIZER),
)
_FINGERPRINTED = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.jinja",
    "tokenizer.model",
    "vocab.*",
    "merges.txt",
)


def fingerprinted(tokenizer_paths: list[Path]) -> list[Path]:
    """Of the files that a source's tokenizer is read from today, those that its fingerprint covered then."""
    return [path for path in tokenizer_paths if any(map(path.match, _FINGERPRINTED))]


def upgraded(store: Store, folder: Path, record: Json) -> Json:
    """The record, with the fields that later releases write.

    Its `artifacts` also name what earlier settings made, and only the run's links tell those apart.
    A copy may have lost its links, so an artifact also counts if its manifest fits the rest of the record.
    """
    finals = {stage: stage for stage in _STAGES} | ({} if _setting(record, "train.tokens") else {"train": "init"})
    stages = {name: _stage_of(name, record) for name in record["artifacts"]}
    made = {name for name, stage in stages.items() if (folder / stage).is_symlink() or (folder / stage).exists()}
    found = {name: Artifact(key, store.folder(key), store.manifest(key)) for name, key in record["artifacts"].items()}
    found = {name: artifact for name, artifact in found.items() if artifact.manifest}
    while True:
        parents = {found[name].content(files) for name in made & set(found) for files in _READ_BY_CHILDREN}
        if not (fitting := {name for name in set(found) - made if _fits(name, found[name], parents, record)}):
            break
        made |= fitting
    log = b""
    with suppress(OSError):
        log = (folder / "logs" / "train.log").read_bytes()
    return record | {
        "finals": finals,
        "made": {name: stage for name, stage in stages.items() if name in made},
        "stops_before_train": finals["train"] not in made and b"train stopped" not in log,
        "source": None,
    }


def _stage_of(name: str, record: Json) -> str:
    kind, _, which = name.partition(":")
    if which == "control":
        return "eval"
    has_corpus = any(key.endswith(".train") for key in record["inputs"]["fingerprints"])
    return {
        "retain": "corpus",
        "parallel": "corpus",
        "generated": "tokenizer" if has_corpus else "corpus",
        "vectors": "align",
        "signal": "align",
        "probe": "init",
        "tokens": "init" if _setting(record, "init.method") == "auto" else "train",
        "score": "eval",
    }.get(kind, kind)


def _fits(name: str, artifact: Artifact, parents: set[str], record: Json) -> bool:
    ingredients = artifact.manifest["ingredients"]
    # Candidates, probes and the control have settings of their own, and these two keys are stored resolved.
    settings = {} if name.startswith(("init:", "probe:", "train:")) else ingredients["settings"]
    plain = {key: value for key, value in settings.items() if key not in ("precision", "corpus.parallel.target")}
    return (
        all(_setting(record, key, value) == value for key, value in plain.items())
        and ingredients["inputs"].items() <= record["inputs"]["fingerprints"].items()
        and set(ingredients["parents"].values()) <= parents
    )


def _setting(record: Json, key: str, default: object = None) -> object:
    value = record["workflow"]
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return default
        value = value[part]
    return value


# Reading a run's run.json, whichever release wrote it, and refusing one that is damaged.

PREVIOUS_FIELDS = ("inputs", "artifacts", "made", "finals", "stops_before_train", "source")


class DamagedRecord(InputError):
    """`run` writes such a record anew, and every other command refuses it."""


class _RecordedInputs(BaseModel):
    precision: str
    scoring_precision: str
    pins: dict[str, Pin]
    fingerprints: dict[str, str]


class _Layout(BaseModel):
    """Of run.json. 0.1.0 wrote only the fields that have no default."""

    workflow: Workflow
    inputs: _RecordedInputs
    generations: dict[str, str]
    artifacts: dict[str, str]
    """By step, its last key. A stale step keeps that, so that `status` can say what changed."""
    made: dict[str, str] = {}
    """The steps that were done for this workflow and these inputs, each with its stage."""
    finals: dict[str, str] = {}
    """By stage, the step whose artifact is its folder."""
    stops_before_train: bool = False
    """The initialized model is what was asked for, and not what a failure left."""
    source: str | None = None
    """The key of the source's copy."""
    previous: Json = {}
    """The `PREVIOUS_FIELDS` of when the run last had a model, while a rerun has yet to make one."""


def standing(record: Json) -> Json:
    """What readers are shown."""
    return record | record.get("previous", {})


def has_model(record: Json) -> bool:
    return record["finals"]["init" if record["stops_before_train"] else "train"] in record["made"]


def read_record(store: Store, name: str) -> Json:
    """With today's fields and workflow keys, whichever release wrote it. Empty if there is none."""
    folder = store.run_folder(name)
    if not (folder / RECORD).exists():
        return {}
    try:
        record = read_json(folder / RECORD)
    except InputError:
        raise _damaged_record(store, name, "is not valid JSON") from None
    check_format(record if isinstance(record, dict) else {}, folder / RECORD)
    try:
        checked = _Layout.model_validate(record)
    except ValidationError:
        raise _damaged_record(store, name, "was edited") from None
    is_whole = set(checked.made) <= set(checked.artifacts) and set(checked.previous) in (set(), set(PREVIOUS_FIELDS))
    if checked.workflow.model not in checked.inputs.pins or not is_whole:
        raise _damaged_record(store, name, "was edited")
    is_copy = RunFolder(store, name).show_copies(record)
    if not {"made", "finals", "stops_before_train", "source"} <= set(record):
        record = upgraded(store, folder, record)
    if is_copy and not (folder / "steps").is_dir():  # 0.1.0 linked only each stage's last step
        made, finals = record["made"].items(), record["finals"].values()
        record["made"] = {
            step: own for step, own in made if step in finals or store.manifest(record["artifacts"][step])
        }
    return record | {"workflow": checked.workflow.model_dump(mode="json")}


def existing_record(store: Store, name: str) -> Json:
    if record := read_record(store, name):
        return record
    if (store.run_folder(name) / WORKFLOW).exists():
        raise _damaged_record(store, name, "was deleted")
    known = ", ".join(store.names()[:20])
    mend = f"choose from {known}" if known else "start one with `tokengraft run`, or set --outputs"
    raise InputError(f"There is no run named {name!r} in {store.outputs}; {mend}.")


def _damaged_record(store: Store, name: str, problem: str) -> DamagedRecord:
    folder = store.run_folder(name)
    mend = store.command("run", str(folder / WORKFLOW), f"--name={name}")
    return DamagedRecord(
        f"The run {name} is damaged: {folder / RECORD} {problem}; restore it, or write it again with {mend}."
    )
