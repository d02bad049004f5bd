"""Refusing a run that cannot fit, with the settings that would."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TypedDict

from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.resources.estimate import Footprint, Machine, Sizes, run_seconds
from tokengraft.pipeline.system.errors import InputError

_GB = 1e9
# The estimate is rough, so only what exceeds the memory by this factor is refused.
_DOUBT = 1.15
_MODEST_VOCABULARY = 32768


class Estimate(TypedDict):
    parameters: int
    host_gb: float
    gpu_gb: float
    disk_gb: float
    download_gb: float
    seconds: int | None
    stages: dict[str, dict[str, float]]
    """The `host_gb`, `gpu_gb` and `disk_gb` of each."""


def check_resources(
    model_folder: Path,
    workflow: Workflow,
    target_rows: int,
    outputs: Path,
    stages: Collection[str] = ("init", "train", "eval"),
    machine: Machine | None = None,
    teacher_folder: Path | None = None,
    steps: Sequence[str] = ("init",),
    text_bytes: float = 0,
    is_chat: bool = False,
) -> Estimate:
    """The estimate in GB for those of `stages` that hold weights. Refuses a run that clearly cannot fit.

    `generated` is the writing of text to retain, and `steps` names those that are yet to be built. If the machine's
    speed is known, the estimate has their `seconds` too.
    """
    machine = machine or Machine.here(workflow.device, outputs)
    teacher = skeleton(teacher_folder).num_parameters() if teacher_folder else 0
    initialized = sum(name.partition(":")[0] == "init" for name in steps)
    demand = _Demand(
        skeleton(model_folder),
        workflow,
        target_rows,
        teacher,
        frozenset(stages),
        initialized,
        text_bytes,
        bool(machine.gpus),
    )
    if "train" in demand.needs() and 0 < len(machine.gpus) < (processes := workflow.train.processes):
        raise InputError(f"train.processes is {processes}, but there are {len(machine.gpus)} GPUs; lower it.")
    if shortage := demand.shortage(machine):
        raise InputError(f"{shortage}; {_advice(demand, machine, 'of disk' in shortage)}.")
    needs, files, sizes = demand.needs(), listed_files(model_folder), demand.sizes()
    report = {
        stage: {"host_gb": _gb(need.on_host(machine)), "gpu_gb": _gb(need.on_gpu(machine)), "disk_gb": _gb(need.disk)}
        for stage, need in needs.items()
    }
    return {
        "parameters": sizes.parameters,
        "host_gb": max((stage["host_gb"] for stage in report.values()), default=0),
        "gpu_gb": max((stage["gpu_gb"] for stage in report.values()), default=0),
        "disk_gb": _gb(sum(need.disk for need in needs.values())),
        "download_gb": 0 if files and all(map(Path.exists, files)) else _gb(sizes.parameters * sizes.stored_width),
        "seconds": round(run_seconds(steps, sizes, machine, is_chat)) if machine.speed else None,
        "stages": report,
    }


@dataclass(frozen=True)
class _Demand:
    model: PreTrainedModel
    workflow: Workflow
    rows: int
    teacher: int
    """Its parameters."""
    stages: frozenset[str]
    initialized: int
    text_bytes: float
    on_gpu: bool

    def sizes(self) -> Sizes:
        return Sizes(self.model, self.workflow, self.rows, self.teacher, self.text_bytes, self.on_gpu)

    def needs(self) -> dict[str, Footprint]:
        sizes = self.sizes()
        needs = {
            "generated": sizes.generate(),
            "init": sizes.init(self.initialized),
            "train": sizes.train(),
            "eval": sizes.score(),
        }
        stages = self.stages if self.workflow.train.tokens else self.stages - {"train"}
        return {stage: need for stage, need in needs.items() if stage in stages}

    def shortage(self, machine: Machine) -> str | None:
        needs = self.needs()
        for stage, need in needs.items():
            room = need.gpu_room(machine)
            memories = ("GPU memory", need.on_gpu(machine), room), ("memory", need.on_host(machine), machine.memory)
            for kind, wanted, present in memories:
                if wanted > _DOUBT * present:
                    title = "Generating text to retain" if stage == "generated" else f"The {stage} stage"
                    return f"{title} needs about {_gb(wanted)} GB of {kind} but has {_gb(present)} GB"
        if (disk := sum(need.disk for need in needs.values())) > machine.disk:
            return f"The run needs about {_gb(disk)} GB of disk but {_gb(machine.disk)} GB are free"
        return None

    def setting(self, key: str, value: object) -> "_Demand":
        section, _, name = key.rpartition(".")
        update = {section: getattr(self.workflow, section).model_copy(update={name: value})} if section else {}
        return replace(self, workflow=self.workflow.model_copy(update=update or {name: value}))


def _mends(demand: _Demand) -> dict[str, Callable[[_Demand], _Demand]]:
    """Those that give up least come first."""
    train, usual, mode = demand.workflow.train, TrainSettings(), demand.workflow.tokenizer.mode
    modest = _MODEST_VOCABULARY + (len(demand.model.get_input_embeddings().weight) if mode == "extend" else 0)

    def setting(key: str, value: object) -> dict[str, Callable[[_Demand], _Demand]]:
        return {f"set {key} to {str(value).lower()}": lambda one: one.setting(key, value)}

    mends = setting("precision", "bf16") | setting("train.gradient_checkpointing", True)
    mends |= setting("train.strategy", "fsdp") | (setting("train.body", "lora") if train.body == "full" else {})
    mends |= setting("train.read_tokens", min(train.reading_size, usual.reading_size))
    for name in ("lora_rank", "sequence_length"):
        mends |= setting(f"train.{name}", min(getattr(train, name), getattr(usual, name)))
    if mode != "adopt" and modest < demand.rows:
        mends[f"lower tokenizer.vocab_size to {modest}"] = lambda one: replace(one, rows=modest)
    mends["choose a smaller train.teacher"] = lambda one: replace(one, teacher=0)
    mends["give text to retain as corpus.retain"] = lambda one: replace(one, stages=one.stages - {"generated"})
    mends |= setting("init.method", "retok")
    return mends | {"stop with --until init": lambda one: replace(one, stages=one.stages - {"train", "eval"})}


def _advice(demand: _Demand, machine: Machine, lacks_disk: bool) -> str:
    """The mends with which the estimate fits, and none that it can do without."""
    mends = _mends(demand)

    def fits(names: list[str]) -> bool:
        return not reduce(lambda one, name: mends[name](one), names, demand).shortage(machine)

    needed = list(mends)
    for name in reversed(mends):
        needed = fewer if fits(fewer := [other for other in needed if other != name]) else needed
    ways = ["run `tokengraft gc`", "point --outputs at a larger disk"] if lacks_disk else []
    return ", or ".join([*ways, " and ".join(needed)] if fits(needed) else ways or ["use a larger machine"])


def _gb(size: float) -> float:
    return round(size / _GB, 1)
