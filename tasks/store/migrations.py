"""Reading what earlier releases stored. These rules describe those releases, and never follow today's plan.

Two rules lie elsewhere, below this module: how `ownership` knows 0.1.0's records, and how `run_folder` knows its logs.
"""

from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.hub.repository import (
    PROCESSOR_FILES,
    Pin,
    folder_at_hand,
    has_chat_template,
    side_paths,
    tokenizer_paths,
)
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.store.artifacts import Artifact, Store

# Of 0.1.0:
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
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"),
    *("tokenizer.model", "vocab.*", "merges.txt"),
)


def fingerprinted_files(folder: Path) -> list[list[Path]]:
    """The files that a tokenizer's fingerprint covers today, and those that it covered in each earlier release."""
    paths, sides = tokenizer_paths(folder), side_paths(folder)
    without_sides = [path for path in paths if path.name in PROCESSOR_FILES or path not in sides]
    return [paths, without_sides, [path for path in without_sides if any(map(path.match, _FINGERPRINTED))]]


def upgraded_record(store: Store, folder: Path, record: Json, is_copy: bool) -> Json:
    """A run.json with today's fields. `is_copy` says that the run's folder has artifacts in place of links."""
    pins = {name: _upgraded_pin(pin) for name, pin in record["inputs"]["pins"].items()}
    record = record | {"inputs": record["inputs"] | {"pins": pins}}
    if not {"made", "finals", "stops_before_train", "source"} <= set(record):
        record |= _outcome_of_first_release(store, folder, record)
    if is_copy and not (folder / "steps").is_dir():  # 0.1.0 linked only each stage's last step
        made, finals = record["made"].items(), record["finals"].values()
        record["made"] = {
            step: stage for step, stage in made if step in finals or store.manifest(record["artifacts"][step])
        }
    return record


def _upgraded_pin(pin: Json) -> Json:
    """An early one does not say whether it is a chat model."""
    if "is_chat" in pin or not pin.get("is_causal"):
        return pin
    folder = folder_at_hand(Pin(pin["reference"], pin["revision"]))
    return pin | {"is_chat": bool(folder and has_chat_template(folder))}


def _outcome_of_first_release(store: Store, folder: Path, record: Json) -> Json:
    """Its `artifacts` also name what earlier settings made, and only the run's links tell those apart.

    A copy may have lost its links, so an artifact also counts if its manifest fits the rest of the record.
    """
    settings, fingerprints = dotted(record["workflow"]), record["inputs"]["fingerprints"]
    finals = {stage: stage for stage in _STAGES} | ({} if settings.get("train.tokens") else {"train": "init"})
    stages = {name: _stage_of(name, settings, fingerprints) for name in record["artifacts"]}
    made = {name for name, stage in stages.items() if (folder / stage).is_symlink() or (folder / stage).exists()}
    found = {name: Artifact(key, store.folder(key), store.manifest(key)) for name, key in record["artifacts"].items()}
    found = {name: artifact for name, artifact in found.items() if artifact.manifest}

    def fits(name: str, parents: set[str]) -> bool:
        ingredients = found[name].manifest["ingredients"]
        # Candidates, probes and the control have settings of their own, and these two keys are stored resolved.
        own = {} if name.startswith(("init:", "probe:", "train:")) else ingredients["settings"]
        return (
            all(settings.get(key, own[key]) == own[key] for key in own.keys() - {"precision", "corpus.parallel.target"})
            and ingredients["inputs"].items() <= fingerprints.items()
            and set(ingredients["parents"].values()) <= parents
        )

    while True:
        parents = {found[name].content(files) for name in made & set(found) for files in _READ_BY_CHILDREN}
        if not (fitting := {name for name in set(found) - made if fits(name, parents)}):
            break
        made |= fitting
    log = b""
    with suppress(OSError):
        log = (folder / "logs" / "train.log").read_bytes()
    return {
        "finals": finals,
        "made": {name: stage for name, stage in stages.items() if name in made},
        "stops_before_train": finals["train"] not in made and b"train stopped" not in log,
        "source": None,
    }


def _stage_of(name: str, settings: Json, fingerprints: dict[str, str]) -> str:
    kind, _, which = name.partition(":")
    if which == "control":
        return "eval"
    return {
        "retain": "corpus",
        "parallel": "corpus",
        "generated": "tokenizer" if any(key.endswith(".train") for key in fingerprints) else "corpus",
        "vectors": "align",
        "signal": "align",
        "probe": "init",
        "tokens": "init" if settings.get("init.method") == "auto" else "train",
        "score": "eval",
    }.get(kind, kind)
