"""Training in this process, or in one process per device under torchrun."""

import gc
import logging
import os
import subprocess
import sys
from contextlib import suppress

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.hardware import PARENT_VARIABLE, usable_cores
from tokengraft.pipeline.system.memory import drop
from tokengraft.pipeline.system.progress import listener
from tokengraft.pipeline.train.spec import TrainingSpec

log = logging.getLogger(__name__)

OUTCOME = "outcome.json"
PROGRESS = "progress.json"
_POLL_SECONDS = 0.5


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
        from tokengraft.pipeline.train.loop import train

        return train(spec)
    folder = spec.checkpoints
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OUTCOME).unlink(missing_ok=True)
    (folder / "spec.json").write_text(spec.model_dump_json(), "utf-8")
    status = _torchrun(spec)
    log.info("torchrun's output:\n%s", (folder / "torchrun.log").read_text("utf-8", "replace"))
    outcome = read_json(folder / OUTCOME)
    for note in outcome.get("notes", []):
        log.warning("%s", note)
    if "report" in outcome and not status:
        return outcome["report"]
    error = InputError if outcome.get("bad_input") else ChildProcessError
    raise error(outcome.get("error", f"A training process died (status {status}), perhaps for lack of memory."))


def _torchrun(spec: TrainingSpec) -> int:
    processes, folder = spec.settings.processes, spec.checkpoints
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", "-m", "tokengraft.pipeline.train.rank", str(folder / "spec.json")]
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
                if progress := read_json(folder / PROGRESS):
                    listener.get()(*progress["state"])
        except KeyboardInterrupt:
            launcher.terminate()  # the ranks save a checkpoint first
            launcher.wait()
            raise
    return launcher.returncode
