"""A step makes one artifact. A stage, which is what users see, is one or more steps.

A step's `build` is handed only what its key hashes, so a forgotten setting is an error and never a stale result.
"""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from tokengraft.pipeline.config.section import HiddenKey, Section
from tokengraft.pipeline.config.workflow import FILE_KEYS, Workflow, within
from tokengraft.pipeline.hub.repository import Part, Pin, fetch
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.steps.inputs import Inputs, keys_behind

if TYPE_CHECKING:
    from tokengraft.pipeline.system.runtime import Runtime

OPERATIONAL = (
    "device",
    "train.checkpoint_steps",
    "train.gradient_checkpointing",
    "train.processes",
    "train.strategy",
    "train.tracker",
)
"""These say where the work is done or how it is watched, and not what comes of it. Any step may read them."""
_UNSET_UNLESS_HASHED = (
    *("corpus.train", "corpus.test", "corpus.retain", "corpus.parallel", "corpus.languages.*.test"),
    *("tokenizer.from", "train.from", "train.teacher", *FILE_KEYS),
    *("tokenizer.read_only", "tokenizer.reading_share"),
    "train.minutes",  # which is train.tokens by then
    "precision",  # which is then fp32
)
"""To a step that does not hash one of these, it has its default: an input that a step is not given is not there."""

_Section = TypeVar("_Section", bound=Section)


@dataclass(frozen=True)
class Parent:
    step: "Step"
    files: tuple[str, ...] = ("*",)
    """Those that the child reads. Only these are in the child's key."""


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    """`KIND`, or `KIND:WHICH` where a run has several of a kind."""
    stage: str
    build: Callable[["Job"], Json]
    """Writes into `job.out` and returns a report. The keywords of a `partial` are hashed with the settings."""
    settings: Json = field(default_factory=dict)
    """By dotted key. These are the values that `build` finds in `job.workflow`."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what it reads from outside `outputs/`, by workflow key."""
    parents: dict[str, Parent] = field(default_factory=dict)
    _: KW_ONLY
    version: int = 1
    """Raise it when the same ingredients would give another result."""

    def __post_init__(self) -> None:
        function = self.build.func if isinstance(self.build, partial) and not self.build.args else self.build
        assert isinstance(function, FunctionType) and not function.__closure__, "it would know more than its key"

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def ingredients(self) -> Json:
        """All that its key hashes, but for its parents."""
        settings = self.settings | getattr(self.build, "keywords", {})
        return {"kind": self.kind, "version": self.version, "settings": settings, "inputs": self.inputs}


@dataclass(frozen=True)
class Job:
    """What a step's `build` works with."""

    step: Step
    _inputs: Inputs
    parents: dict[str, Path]
    out: Path
    checkpoints: Path
    """Outlives a failure."""
    run_folder: Path

    @cached_property
    def workflow(self) -> Workflow:
        """With the step's settings, the names of its inputs and the operational keys. Any other raises `HiddenKey`."""
        return _narrowed(self._inputs.workflow, self.step.settings, {*OPERATIONAL, *keys_behind(self.step.inputs)})

    @property
    def runtime(self) -> "Runtime":
        from tokengraft.pipeline.system.runtime import Runtime

        return Runtime.choose(self.workflow.device, self.workflow.precision)

    @property
    def pins(self) -> dict[str, Pin]:
        """By the names that `workflow` gives to models and datasets."""
        return self._inputs.pins

    def folder(self, key: str, part: Part) -> Path:
        """Of the model that this workflow key names."""
        if key not in self.step.inputs and not (part == "tokenizer" and f"{key}.tokenizer" in self.step.inputs):
            raise HiddenKey(f"The {part} of {key} must be among the inputs of {self.step.name}")
        return fetch(self._inputs.pin(key), part)


def _narrowed(section: _Section, settings: Json, kept: Collection[str], prefix: str = "") -> _Section:
    """A copy that holds the `settings`, and of its own values only those that are `kept`."""
    values: dict[str, Any] = {}
    for name, about in type(section).model_fields.items():
        key, own = prefix + (about.alias or name), getattr(section, name)
        if key in settings or key in kept:
            values[name] = settings.get(key, own)
        elif any(fnmatchcase(key, pattern) for pattern in _UNSET_UNLESS_HASHED):
            values[name] = about.get_default()
        elif isinstance(own, Section):
            values[name] = _narrowed(own, settings, kept, f"{key}.")
        elif isinstance(own, dict):  # under names of the user's own: languages, or overridden tokens
            values[name] = {
                entry: _narrowed(item, settings, kept, f"{key}.{entry}.") if isinstance(item, Section) else item
                for entry, item in own.items()
                if any(within(other, [f"{key}.{entry}"]) for other in (*settings, *kept))
            }
    return section.with_only(values)
