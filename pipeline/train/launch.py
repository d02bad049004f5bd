"""Choosing a run's recipe, and training it in this process, or in one process per device under torchrun."""

import gc
import logging
import os
import subprocess
import sys
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from pkgutil import resolve_name

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.hardware import PARENT_VARIABLE, die_with_parent, usable_cores
from tokengraft.pipeline.system.memory import drop
from tokengraft.pipeline.system.progress import listener
from tokengraft.pipeline.train.spec import TrainingSpec

log = logging.getLogger("tokengraft.pipeline.train.launch")

_OUTCOME = "outcome.json"
_PROGRESS = "progress.json"
_POLL_SECONDS = 0.5


RECIPES = {
    "language": "train.language:recipe",
    "read_only": "train.language:read_only_recipe",
    "task": "train.task:recipe",
    "translation": "train.translation:recipe",
    "language hypernetwork": "experimental.hypernetwork_training:language_recipe",
    "task hypernetwork": "experimental.hypernetwork_training:task_recipe",
}
"""Each takes a `TrainingContext`, and gives a `Recipe`."""


def train(spec: TrainingSpec) -> Json:
    """As one rank, or as the only one."""
    import torch

    from tokengraft.pipeline.system.runtime import Runtime
    from tokengraft.pipeline.train.context import TrainingContext
    from tokengraft.pipeline.train.distributed import Ranks, fast_matmul
    from tokengraft.pipeline.train.engine import Engine
    from tokengraft.pipeline.vocab.languages import LANGUAGES_FILE

    name = "read_only" if spec.read_only else "language" if folder_kind(spec.source) in LANGUAGE_MODELS else "task"
    name = "translation" if (spec.tokens / LANGUAGES_FILE).exists() else name
    recipe = resolve_name(f"tokengraft.pipeline.{RECIPES[f'{name} hypernetwork' if spec.sampled else name]}")
    ranks = Ranks(spec.settings, Runtime.choose(spec.device, spec.precision), str(spec.tracker_folder))
    with fast_matmul(ranks.runtime), torch.enable_grad():  # a Python caller may have turned gradients off
        report = Engine(recipe(TrainingContext(spec, ranks)), spec, ranks).train()
    # FSDP must go before its process group does. As the group's last owner it would wait for the group's threads
    # while holding the GIL, which they may need.
    if ranks.count > 1:
        gc.collect()
    ranks.accelerator.end_training()
    return report


def launch_training(spec: TrainingSpec) -> Json:
    """Under a cluster's launcher this process is already one of the ranks."""
    import torch

    is_rank = "TORCHELASTIC_RUN_ID" in os.environ or "LOCAL_RANK" in os.environ
    if is_rank or spec.settings.processes > 1:
        # Earlier steps left copies of a model on every GPU, and no other process can use that memory until it is freed.
        drop("model")
        gc.collect()
        torch.cuda.empty_cache()
    if is_rank or spec.settings.processes == 1:
        return train(spec)
    folder = spec.checkpoints
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _OUTCOME).unlink(missing_ok=True)
    (folder / "spec.json").write_text(spec.model_dump_json(), "utf-8")
    status = _torchrun(spec)
    log.info("torchrun's output:\n%s", (folder / "torchrun.log").read_text("utf-8", "replace"))
    outcome = read_json(folder / _OUTCOME)
    for note in outcome.get("notes", []):
        log.warning("%s", note)
    if "report" in outcome and not status:
        return outcome["report"]
    error = InputError if outcome.get("bad_input") else ChildProcessError
    raise error(outcome.get("error", f"A training process died (status {status}), perhaps for lack of memory."))


def _torchrun(spec: TrainingSpec) -> int:
    processes, folder = spec.settings.processes, spec.checkpoints
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", "-m", "tokengraft.pipeline.train.launch", str(folder / "spec.json")]
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    if sys.platform == "linux":  # the ranks are on one machine, whose host name may not resolve
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    environment = defaults | os.environ | {PARENT_VARIABLE: str(os.getpid())}
    with (
        (folder / "torchrun.log").open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT) as launcher,
    ):
        try:
            while launcher.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    launcher.wait(_POLL_SECONDS)
                if progress := read_json(folder / _PROGRESS):
                    listener.get()(*progress["state"])
        except KeyboardInterrupt:
            launcher.terminate()  # the ranks save a checkpoint first
            launcher.wait()
            raise
    return launcher.returncode


def _rank(path: Path) -> None:
    """Under torchrun. It reports through files beside the spec's."""
    die_with_parent()
    is_first, warnings = os.environ.get("RANK") == "0", BufferingHandler(sys.maxsize)
    logging.getLogger("tokengraft").addHandler(warnings)
    if is_first:
        listener.set(lambda *state: write_json(path.with_name(_PROGRESS), {"state": state}))
    try:
        report = train(TrainingSpec.model_validate_json(path.read_bytes()))
    except Exception as error:
        if not path.with_name(_OUTCOME).exists():  # the first error is the cause of the others
            write_json(
                path.with_name(_OUTCOME), {"error": f"{first_line(error)}.", "bad_input": isinstance(error, InputError)}
            )
        raise
    if is_first:
        write_json(
            path.with_name(_OUTCOME), {"report": report, "notes": [note.getMessage() for note in warnings.buffer]}
        )


if __name__ == "__main__":
    _rank(Path(sys.argv[1]))
