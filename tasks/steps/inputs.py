"""What a run reads from outside `outputs/`: files by their content, and Hub repositories by their revision."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tokengraft.pipeline.config.catalog import METHODS, needs_of
from tokengraft.pipeline.config.hypernetwork import CONFIG, WEIGHTS, WORDS, read_config
from tokengraft.pipeline.config.stages import HubDataset, TrainSettings
from tokengraft.pipeline.config.workflow import FILE_KEYS, MODEL_KEYS, Workflow, methods_to_run, within
from tokengraft.pipeline.corpus.paths import expand, kind_of, sources_of
from tokengraft.pipeline.evaluate.harness import data_files, is_task_file
from tokengraft.pipeline.hub.repository import Part, Pin, fetch, pin_dataset, pin_model, tokenizer_paths, weight_paths
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.hardware import choose_precision, has_bf16_gpu
from tokengraft.tasks.store.ownership import FileHashes, digest
from tokengraft.tasks.store.run_record import RecordedInputs, Retries

_DECODED = ("tokenizer.words_file", "eval.labelled", "translation.test")
"""Their fingerprints cover corpus.encoding, which the corpus's own steps have among their settings."""


@dataclass
class Inputs:
    workflow: Workflow
    precision: str
    """What `auto` meant on the machine that started the run."""
    scoring_precision: str
    pins: dict[str, Pin] = field(default_factory=dict)
    """By the name that the workflow uses."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """By workflow key. A model has a second one, KEY.tokenizer, that leaves its weights out."""
    missing: dict[str, str] = field(default_factory=dict)
    """By workflow key: why inputs that were there when the run began cannot be read now."""
    is_auto: bool = False
    """Whether the mode in `workflow` stands for `auto`."""
    keeps_mode: bool = False
    """Whether that is the mode in which the stored run made its tokenizer, whatever `auto` would choose now."""
    budget_reason: str | None = None
    """If the run chose the budget in `workflow`: why it is that."""
    retries: Retries = field(default_factory=Retries)

    @cached_property
    def _values(self) -> Json:
        return self.workflow.select(*Workflow.model_fields)

    def select(self, *keys: str, without: tuple[str, ...] = ()) -> Json:
        """As `Workflow.select`, with the precision that was chosen."""
        values = self._values | {"precision": self.precision}
        return {key: value for key, value in values.items() if within(key, keys) and key not in without}

    def fingerprint(self, *keys: str) -> dict[str, str]:
        """Of the keys that the workflow sets."""
        return {key: self.fingerprints[key] for key in keys if key in self.fingerprints}

    def pin(self, key: str) -> Pin:
        return self.pins[self._values[key]]

    def folder(self, key: str, part: Part) -> Path:
        return fetch(self.pin(key), part)

    @property
    def language_weights(self) -> Json:
        """The settings that shape any sample of the corpus."""
        return {f"corpus.languages.{name}.weight": one.weight for name, one in self.workflow.corpus.languages.items()}

    @property
    def training(self) -> TrainSettings:
        return self.workflow.training(self.pin("model").is_causal)

    @property
    def may_double(self) -> bool:
        """Only once, and never a budget that was asked for, in tokens or in minutes."""
        return bool(self.budget_reason) and not (self.workflow.train.minutes or self.retries.is_doubled)

    @property
    def has_corpus(self) -> bool:
        return self.workflow.corpus.has_training_text

    @property
    def translates(self) -> bool:
        """Whether the model is run as a translator. T5 is if it is asked to be, or given pairs for no other use."""
        workflow, by = self.workflow, self.pin("model").translates_by
        has_pairs = workflow.corpus.parallel and workflow.init.method == "fitted" and not workflow.init.signals
        is_implied = by == "prefixes" and has_pairs and workflow.tokenizer.mode in ("extend", "prune")
        return by == "codes" or workflow.translation.is_set or bool(is_implied)

    @property
    def has_donor(self) -> bool:
        if self.workflow.tokenizer.origin is None or not self.workflow.init.use_donor:
            return False
        return self.pin("tokenizer.from").has_weights and self.pin("tokenizer.from").is_causal

    @property
    def methods(self) -> list[str]:
        present: Json = {"corpus": self.has_corpus or self.translates, "donor": self.has_donor}
        present["parallel"] = self.workflow.corpus.parallel
        present["hypernetwork"] = self.workflow.init.hypernetwork
        return methods_to_run(self.workflow.init, {name for name, given in present.items() if given})

    def record(self) -> RecordedInputs:
        return RecordedInputs(
            precision=self.precision,
            scoring_precision=self.scoring_precision,
            pins=self.pins,
            fingerprints=self.fingerprints,
            mode=self.workflow.tokenizer.mode if self.is_auto else None,
            tokens=self.workflow.train.budget if self.budget_reason else None,
            retries=self.retries,
        )


def read_inputs(workflow: Workflow, hashes: FileHashes, earlier: RecordedInputs, recorded: Workflow | None) -> Inputs:
    """`earlier` is from the run of this name, whose Hub revisions are kept.

    A run that goes on from its `recorded` workflow also keeps its precision, and the fingerprints of what is gone.
    """
    inputs = Inputs(workflow, workflow.precision, "fp32")
    # A pin made offline knows only what the cache held, so a new start asks again.
    lasting = {
        name: pin for name, pin in earlier.pins.items() if pin.revision and (recorded or pin.files or not pin.problem)
    }
    reader, named_before = _Fingerprinter(inputs, hashes, lasting), _named(recorded) if recorded else {}
    for key, given in _named(workflow).items():
        try:
            inputs.fingerprints |= reader.model(key, given) if isinstance(given, str) else reader.files(key, given)
        except InputError as error:
            if named_before.get(key) != given:
                if key == "align.encoder" and workflow.init.method == "auto":
                    raise InputError(f"{error} Or list init.candidates without tokenadapt.") from None
                raise
            kept = earlier.fingerprints
            inputs.missing[key] = str(error)
            inputs.fingerprints |= {name: kept[name] for name in (key, f"{key}.tokenizer") if name in kept}
            inputs.pins |= {given: earlier.pins[given]} if isinstance(given, str) else {}
    _check_models(inputs)
    if recorded and (recorded.precision, recorded.device) == (workflow.precision, workflow.device):
        inputs.precision, inputs.scoring_precision = earlier.precision, earlier.scoring_precision
    else:
        if workflow.precision == "auto":
            inputs.precision = choose_precision(workflow.device, inputs.pin("model").is_bf16)
        if has_bf16_gpu(workflow.device):  # scores are exact unless a GPU makes bf16 worth it
            inputs.scoring_precision = inputs.precision
    return inputs


def check_unchanged(inputs: Inputs, hashes: FileHashes, fingerprints: dict[str, str]) -> None:
    """A file edited since the run began would be cached under the key of its old content."""
    now = read_inputs(inputs.workflow, hashes, inputs.record(), inputs.workflow).fingerprints if fingerprints else {}
    if changed := [key for key in fingerprints if now[key] != fingerprints[key]]:
        raise InputError(f"{changed[0]} changed while the run was going; run again.")


def keys_behind(fingerprints: dict[str, str]) -> set[str]:
    """The workflow keys that these fingerprints answer for."""
    keys = {key.removesuffix(".tokenizer") for key in fingerprints}
    return keys | {"corpus.encoding"} if keys.intersection(_DECODED) else keys


def content_of(paths: list[Path], hash_of: Callable[[Path], str]) -> str:
    """The fingerprint of a model's files."""
    hashes: dict[str, str] = {}
    for path in paths:  # each module of a sentence encoder has a config.json too
        hashes[path.name] = hashes.get(path.name, "") + hash_of(path)
    return digest(hashes)


def _named(workflow: Workflow) -> dict[str, str | list[str | HubDataset]]:
    """By key: a list of files or datasets, or one model."""
    values, init, parallel = workflow.select(*FILE_KEYS, *MODEL_KEYS), workflow.init, workflow.corpus.parallel
    named: Json = {**sources_of(workflow.corpus), "corpus.parallel": parallel and [parallel.path]}
    named |= {key: values[key] and [values[key]] for key in FILE_KEYS}
    named["eval.tasks"] = list(filter(is_task_file, workflow.eval.tasks))
    named |= {key: values[key] for key in MODEL_KEYS}
    methods = (init.candidates or METHODS) if init.method == "auto" else [init.method]
    if not any("encoder" in needs_of(method, init.signals) for method in methods):
        del named["align.encoder"]
    return {key: given for key, given in named.items() if given}


def _check_models(inputs: Inputs) -> None:
    """Only what planning relies on; `preflight` checks the rest."""
    for key in inputs.fingerprint("model", "train.teacher", "train.from"):
        inputs.pin(key).require_model(key)
    if "align.encoder" in inputs.fingerprints and not inputs.pin("align.encoder").has_weights:
        raise InputError("align.encoder has no config.json with weights; name a sentence encoder.")
    has_text = inputs.has_corpus or inputs.pin("model").is_causal or inputs.workflow.corpus.retain
    has_pairs = inputs.translates and inputs.workflow.corpus.parallel
    if not (has_text or has_pairs or inputs.workflow.tokenizer.only_listed):
        raise InputError("This model cannot generate text to stand in for a corpus; give --corpus.")


@dataclass
class _Fingerprinter:
    inputs: Inputs
    hashes: FileHashes
    pinned: dict[str, Pin]

    def model(self, key: str, reference: str) -> dict[str, str]:
        pin = self.inputs.pins.get(reference) or self.pinned.get(reference) or pin_model(reference, key)
        self.inputs.pins[reference] = pin
        if pin.revision:
            return dict.fromkeys((key, f"{key}.tokenizer"), f"{pin.reference}@{pin.revision}")

        tokenizer, weights = tokenizer_paths(Path(pin.reference)), weight_paths(Path(pin.reference))
        return {key: content_of(tokenizer + weights, self._hash), f"{key}.tokenizer": content_of(tokenizer, self._hash)}

    def files(self, key: str, sources: list[str | HubDataset]) -> dict[str, str]:
        if key == "init.hypernetwork":
            read_config(folder := Path(str(sources[0])))
            return {key: digest([self._hash(folder / name) for name in (CONFIG, WEIGHTS, WORDS)])}
        if key == "eval.tasks":
            sources = [*sources, *(path for task in sources for path in data_files(str(task)))]
        parts = [self._dataset(one, key) if isinstance(one, HubDataset) else self._paths(one, key) for one in sources]
        if key in _DECODED and self.inputs.workflow.corpus.encoding != "utf-8":
            parts.append([self.inputs.workflow.corpus.encoding])
        return {key: digest([item for part in parts for item in part])}

    def _paths(self, pattern: str, key: str) -> list[str]:
        # The endings say how a file is read; the rest of its name changes nothing.
        return [kind_of(path) + path.suffix.lower() + self._hash(path) for path in expand(pattern, key)]

    def _dataset(self, dataset: HubDataset, key: str) -> list[str]:
        name = dataset.dataset
        from tokengraft.pipeline.corpus.read import UA_GEC, ua_gec_version

        if name == UA_GEC:
            return [name, ua_gec_version()]
        pin = self.inputs.pins[name] = self.pinned.get(name) or pin_dataset(name)
        if pin.revision:
            return [pin.reference, pin.revision, str(dataset.config), dataset.split]
        # A dataset's file names say which config and split they belong to.
        files = {os.path.relpath(path, name): self._hash(path) for path in Path(name).rglob("*") if path.is_file()}
        return [digest(files), str(dataset.config), dataset.split]

    def _hash(self, path: Path) -> str:
        try:
            return self.hashes.of(path)
        except OSError as error:
            raise InputError(
                f"{path} cannot be read ({error.strerror}); check the file and its permissions."
            ) from error
