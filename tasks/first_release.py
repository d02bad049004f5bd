"""Reading runs that 0.1.0 stored. These rules describe that release, and never follow today's plan."""

from contextlib import suppress
from pathlib import Path

from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.store import Artifact, Store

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
