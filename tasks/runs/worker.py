"""A step in a fresh process of its own, with its share of the cores and one GPU."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

from tokengraft.pipeline.system.files import write_json
from tokengraft.pipeline.system.hardware import (
    PARENT_VARIABLE,
    configure_libraries,
    die_with_parent,
    usable_cores,
    visible_gpus,
)
from tokengraft.tasks.runs.building import build_step, describe_failure
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.runs.states import Invocation, step_failure
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.ownership import is_held

_GPU_POLL_SECONDS = 0.1
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def build_in_own_process(run: Run, step: Step, invocation: Invocation) -> None:
    threads = str(max(1, usable_cores() // invocation.workers))
    settings = dict.fromkeys(_THREAD_VARIABLES, threads) | {PARENT_VARIABLE: str(os.getpid())}
    command = [sys.executable, "-m", __name__, str(run.store.outputs), run.name, step.name, invocation.id]
    with _one_gpu(run) as gpu:
        if invocation.stopping.is_set():
            return
        status = subprocess.run(command, env=os.environ | settings | gpu, stdout=sys.__stderr__).returncode
    if run.plan.artifact(step) or invocation.stopping.is_set():
        return
    error = ChildProcessError(f"Its process was killed (status {status}), perhaps for lack of memory.")
    if step_failure(run, step).get("time", 0) < invocation.began:
        work = run.store.work_folder(str(run.plan.key(step)))
        work.folder.mkdir(parents=True, exist_ok=True)
        write_json(work.failure, describe_failure(error, step))
    raise error


@contextmanager
def _one_gpu(run: Run) -> Iterator[dict[str, str]]:
    """Waits for a GPU that no other worker of this command has."""
    store = run.store
    for gpu in cycle(visible_gpus(run.workflow.device)):
        path = store.work / f"gpus-{os.getpid()}" / gpu.replace("/", "-")
        if not is_held(path):
            with store.locks.hold(path):
                yield {"CUDA_VISIBLE_DEVICES": gpu}
            return
        time.sleep(_GPU_POLL_SECONDS)
    yield {}


def main(outputs: str, name: str, step: str, invocation: str) -> int:
    die_with_parent()
    configure_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run = Run(Store(Path(outputs)), name)
        build_step(run.plan, run.plan.steps[step], name, invocation)
        run.save()
    except (Exception, KeyboardInterrupt):  # the step's folder holds the error and its log
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
